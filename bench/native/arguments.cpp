#include "arguments.h"

#include <format>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string_view>

namespace bench {

Arguments::Arguments(int argc, char** argv) {
  for (const std::string_view argument : std::span(argv, argc).subspan(1)) {
    const size_t separator = argument.find('=');
    if (separator == std::string_view::npos)
      throw std::invalid_argument(std::format("the argument '{}' must have the form name=value", argument));
    values_[std::string(argument.substr(0, separator))] = argument.substr(separator + 1);
  }
}

const std::string& Arguments::get_string(const std::string& name) const {
  if (!values_.contains(name)) throw std::invalid_argument(std::format("the argument '{}' is missing", name));
  return values_.at(name);
}

std::vector<int64_t> Arguments::get_integers(const std::string& name) const {
  const auto parse_integer = [](auto digits) { return std::stoll(std::string(std::from_range, digits)); };
  return get_string(name) | std::views::split(',') | std::views::transform(parse_integer) |
         std::ranges::to<std::vector<int64_t>>();
}

}  // namespace bench
