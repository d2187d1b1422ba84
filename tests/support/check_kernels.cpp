// The layers of the 1-bit runtime against plain loops. It needs no Python, so it also runs under
// ASan and qemu. It checks the kernels that $MATTEKD_CHECKED.names, or the macro CHECKED.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "program.h"

#ifndef CHECKED
#define CHECKED choose_kernels()
#endif

using namespace mattekd;

static std::mt19937 rng(0);
static int between(int low, int high) { return low + rng() % (high - low + 1); }

static std::vector<float> random_floats(int count, float limit) {
  std::vector<float> values(count);
  for (float& value : values) value = limit * between(-1000, 1000) / 1000;
  return values;
}

template <typename Visit>
static void each_value(const Map& map, Visit visit) {
  for (int y = 0; y < map.height; y++)
    for (int x = 0; x < map.width; x++)
      for (int c = 0; c < map.channels; c++) visit(y, x, c, map.at(y, x)[c]);
}

static Map random_map(Program& program, Size size, int channels) {
  const Map map = program.new_map(size, channels);
  each_value(map, [](int, int, int, float& value) { value = between(-8, 8); });
  return map;
}

static Size divided(Size size, int by) {
  return {(size.height + by - 1) / by, (size.width + by - 1) / by};
}

static float clamped(const Map& map, int y, int x, int c) {
  return map.at(std::clamp(y, 0, map.height - 1), std::clamp(x, 0, map.width - 1))[c];
}

static float doubled(const Map& map, int y, int x, int c) {
  const int row = y / 2 + (y % 2 ? 1 : -1), column = x / 2 + (x % 2 ? 1 : -1);
  return (9 * clamped(map, y / 2, x / 2, c) + 3 * clamped(map, row, x / 2, c) +
          3 * clamped(map, y / 2, column, c) + clamped(map, row, column, c)) / 16;
}

// Calls `add` with each tap of a kernel that lies inside the picture.
template <typename Add>
static void each_tap(Size size, int side, int y, int x, Add add) {
  for (int tap = 0; tap < side * side; tap++) {
    const int row = y + tap / side - side / 2, column = x + tap % side - side / 2;
    if (row >= 0 && row < size.height && column >= 0 && column < size.width) add(tap, row, column);
  }
}

static bool binary_convolution_is_exact(int trial) {
  Program program(CHECKED);
  const Size size{between(1, 7), between(1, 19)};
  const int step = between(1, 2), side = 1 + 2 * between(0, 1), outputs = between(1, 56);
  const bool extreme = trial % 20 == 0;  // Every sign differs, which would overflow a byte.
  std::vector<Map> maps;
  int inputs = 0;
  for (int count = between(1, 3), n = 0; n < count; n++) {
    const int channels = trial % 10 ? between(1, 30) : between(250, 400);
    maps.push_back(random_map(program, n == 0 && count > 1 ? divided(size, 2) : size, channels));
    inputs += channels;
  }
  Layer layer;
  layer.outputs = outputs, layer.side = side;
  layer.scale.assign(outputs, 1), layer.offset.assign(outputs, 0);
  for (int n = 0; n < inputs; n++) layer.threshold.push_back(extreme ? -9 : between(-3, 3) + 0.01f);
  const int bytes = (inputs + 7) / 8;
  for (int n = 0; n < outputs * side * side * bytes; n++) layer.bits.push_back(extreme ? 0 : rng());
  Layer other = layer;
  other.threshold = random_floats(inputs, 3);
  std::vector<float> where(divided(size, step).height * divided(size, step).width);
  for (float& wanted : where) wanted = trial % 3 || rng() % 2;

  const Packed packed = trial % 2 ? program.pack(maps, {&layer})[0]
                                  : program.pack(maps, {&other, &layer})[1];
  const Map out = program.convolve(packed, layer, {.step = step, .where = where.data()});
  program.run();

  std::vector<bool> signs;
  for (int pixel = 0; pixel < size.height * size.width; pixel++)
    for (const Map& map : maps)
      for (int c = 0, y = pixel / size.width, x = pixel % size.width; c < map.channels; c++) {
        const float value = size == map ? map.at(y, x)[c] : doubled(map, y, x, c);
        signs.push_back(value > layer.threshold[signs.size() % inputs]);
      }
  bool exact = out.channels == outputs && divided(size, step) == out;
  each_value(out, [&](int y, int x, int output, float value) {
    int sum = 0;
    each_tap(size, side, y * step, x * step, [&](int tap, int row, int column) {
      const uint8_t* weights = &layer.bits[(output * side * side + tap) * bytes];
      const int first = (row * size.width + column) * inputs;
      for (int n = 0; n < inputs; n++)
        sum += signs[first + n] == (weights[n / 8] >> n % 8 & 1) ? 1 : -1;
    });
    exact &= value == sum * where[y * out.width + x];
  });
  return exact;
}

static bool float_convolution_and_all_that_is_fused_agree(int trial) {
  Program program(CHECKED);
  const Size size{between(1, 9), between(1, 21)};
  const int inputs = 5, outputs = 8 * between(1, 2);
  const Map in = random_map(program, size, inputs), out = random_map(program, size, outputs);
  const Map shortcut = random_map(program, size, outputs), expected = program.new_map(size, outputs);
  Layer layer;
  layer.outputs = outputs, layer.side = 3, layer.weights = random_floats(outputs * 9 * inputs, 0.2);
  for (auto* part : {&layer.scale, &layer.offset, &layer.slope, &layer.after})
    *part = random_floats(outputs, 1);
  std::vector<float> mask = random_floats(size.height * size.width, 1);
  for (float& gate : mask) gate = std::max(gate, 0.f);
  const Activation activation = Activation(trial % 3);

  each_value(expected, [&](int y, int x, int c, float& value) {
    double sum = 0;
    each_tap(size, 3, y, x, [&](int tap, int row, int column) {
      for (int n = 0; n < inputs; n++)
        sum += in.at(row, column)[n] * layer.weights[(c * 9 + tap) * inputs + n];
    });
    sum = sum * layer.scale[c] + layer.offset[c] + shortcut.at(y, x)[c];
    sum = activation == SIGMOID ? 1 / (1 + exp(-sum))
          : activation == TANH  ? tanh(sum)
                                : sum * (sum > 0 ? 1 : layer.slope[c]) + layer.after[c];
    value = sum * mask[y * size.width + x] + out.at(y, x)[c];
  });
  const Options options{.activation = activation, .out = out, .shortcut = shortcut, .addend = out,
                        .where = mask.data(), .gated = true};
  const Map half = program.halve(program.convolve_floats(in, layer, options));
  program.run();

  bool close = true;
  each_value(out, [&](int y, int x, int c, float value) {
    close &= std::abs(value - expected.at(y, x)[c]) < 1e-5;
  });
  each_value(half, [&](int y, int x, int c, float value) {
    for (int n = 0; n < 4; n++) value -= clamped(expected, 2 * y + n / 2, 2 * x + n % 2, c) / 4;
    close &= std::abs(value) < 1e-5;
  });
  return close;
}

int main() {
  for (int trial = 0; trial < 200; trial++) {
    threads = 1 + (trial % 25 == 1);
    if (!binary_convolution_is_exact(trial)) return printf("binary trial %d differs\n", trial), 1;
    if (!float_convolution_and_all_that_is_fused_agree(trial))
      return printf("float trial %d differs\n", trial), 1;
  }
  printf("%s is exact\n", CHECKED.name);
}
