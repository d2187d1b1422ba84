#include "resizing.h"

#include <algorithm>
#include <cmath>

namespace mattekd {

double safe_ratio(Size size, double ratio) {
  const float single = ratio, raised = single * (1 + 0x1p-22f);
  for (const float side : {size.height, size.width})
    if (std::floor(std::min<double>(side * single, side * ratio)) < std::floor(side * raised))
      return raised;
  return ratio;
}

std::vector<Tap> taps(int from, int to, float step) {
  std::vector<Tap> taps(to);
  for (int n = 0; n < to; n++) {
    const float place = std::max<float>(step * (n + 0.5) - 0.5, 0);
    const int first = std::min(int(place), from - 1);
    taps[n] = {first, std::min(first + 1, from - 1), std::min(place - first, 1.f)};
  }
  return taps;
}

void resize(const Plane& from, Plane& to) {
  Plane stretched({from.height, to.width});
  const std::vector<Tap> rows = taps(from.height, to.height), columns = taps(from.width, to.width);
  for (int y = 0; y < from.height; y++)
    for (int x = 0; x < to.width; x++) {
      const auto [left, right, share] = columns[x];
      stretched.row(y)[x] = (1 - share) * from.row(y)[left] + share * from.row(y)[right];
    }
  for (int y = 0; y < to.height; y++) {
    const auto [top, bottom, share] = rows[y];
    for (int x = 0; x < to.width; x++)
      to.row(y)[x] = (1 - share) * stretched.row(top)[x] + share * stretched.row(bottom)[x];
  }
}

Plane find_edges(const Map& coarse) {
  Plane solid(coarse), edges(coarse);
  Plane half({std::max(coarse.height / 2, 1), std::max(coarse.width / 2, 1)});
  for (int y = 0; y < coarse.height; y++)
    for (int x = 0; x < coarse.width; x++) solid.row(y)[x] = coarse.at(y, x)[3] > 0;
  resize(solid, half);
  resize(half, edges);
  for (size_t n = 0; n < edges.values.size(); n++)
    edges.values[n] = std::abs(edges.values[n] - solid.values[n]) >= 0.01f;
  return edges;
}

void widen(const Plane& mask, Plane& to) {
  std::vector<float> columns(mask.width + 2);
  for (int y = 0; y < mask.height; y++) {
    const float* above = mask.row(std::max(y - 1, 0));
    const float* below = mask.row(std::min(y + 1, mask.height - 1));
    for (int x = 0; x < mask.width; x++) columns[x + 1] = above[x] + mask.row(y)[x] + below[x];
    for (int x = 0; x < mask.width; x++) to.row(y)[x] = columns[x] + columns[x + 1] + columns[x + 2];
  }
}

}  // namespace mattekd
