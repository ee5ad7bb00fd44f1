#include "core/problems.h"

namespace treadle {

std::vector<Matrix> RowGroups::split(const View<3>& rows) const {
  std::vector<Matrix> matrices(count);
  int64_t end = 0;
  for (int64_t group = 0; group < count; ++group) {
    matrices[group] = Matrix::from_view(rows, group);
    if (!ends && !sizes) continue;
    const int64_t begin = end;
    end = ends ? ends.get_row().get_integer(group) : begin + sizes.get_row().get_integer(group);
    matrices[group] = matrices[group].get_block({begin, end});
  }
  return matrices;
}

}  // namespace treadle
