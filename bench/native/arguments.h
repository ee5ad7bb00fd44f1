// Parses command-line arguments of the form name=value, where a value may be a comma-separated list.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace bench {

class Arguments {
 public:
  Arguments(int argc, char** argv);

  // Each throws std::invalid_argument if `name` is missing.
  const std::string& get_string(const std::string& name) const;
  int64_t get_integer(const std::string& name) const { return std::stoll(get_string(name)); }
  bool get_bool(const std::string& name) const { return get_integer(name) != 0; }
  std::vector<int64_t> get_integers(const std::string& name) const;

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace bench
