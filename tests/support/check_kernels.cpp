// The kernels against plain loops, with no Python, so that they can run under ASan and qemu.
// Every buffer has its exact size, so a stray access shows.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "kernels.cpp"

static std::mt19937 rng(0);
static int between(int low, int high) { return low + rng() % (high - low + 1); }
static int round_up(int number, int multiple) { return (number + multiple - 1) / multiple * multiple; }

struct Buffer {
  std::vector<float> values;
  Map map;
  Buffer(int height, int width, int channels) : values(height * width * round_up(channels, 8)) {
    for (float& value : values) value = between(-8, 8) + 0.5f;
    map = {values.data(), height, width, channels, round_up(channels, 8)};
  }
};

static bool binary_convolution_is_exact(int trial) {
  const int inputs = trial % 10 ? between(1, 70) : between(250, 1100), outputs = 8 * between(1, 7);
  const int height = between(1, 7), width = between(1, 19), k = 1 + 2 * between(0, 1);
  const int step = between(1, 2), stride = round_up(round_up(inputs, 8) / 8, GRANULE);
  const bool extreme = trial % 20 == 0;  // Every sign differs, which would overflow a byte.
  Buffer in(height, width, inputs), out((height + step - 1) / step, (width + step - 1) / step, outputs);

  std::vector<uint8_t> bits((height + 2) * (width + 2) * stride);
  std::vector<float> thresholds(round_up(inputs, 8), INFINITY);
  std::fill_n(thresholds.begin(), inputs, extreme ? -9 : 0);
  const Packing packing{{bits.data(), height, width, stride}, 0, thresholds.data()};
  pack(&in.map, &packing, 1);

  const int bytes = k * k * stride;
  std::vector<uint8_t> weights(round_up(outputs, BLOCK) * bytes), arranged(weights.size() * EXPANSION);
  std::vector<float> padding(k * k * outputs, inputs / 2.f), where(out.map.height * out.map.width);
  for (int o = 0; o < outputs && !extreme; o++)
    for (int tap = 0; tap < k * k; tap++)
      for (int i = 0; i < inputs; i++)
        if (rng() % 2) weights[o * bytes + tap * stride + i / 8] |= 1 << i % 8, padding[tap * outputs + o]--;
  arrange(weights.data(), round_up(outputs, BLOCK), bytes, arranged.data());
  for (float& wanted : where) wanted = trial % 3 || rng() % 2;
  const std::vector<float> scale(outputs, -2), offset(outputs, k * k * inputs), one(outputs, 1), zero(outputs);
  const std::vector<float> before = out.values;
  const Convolution convolution{out.map, k, step, PRELU, arranged.data(), padding.data(), scale.data(),
                                offset.data(), one.data(), zero.data(), {}, {}, where.data(), 0};
  convolve_signs(&packing.signs, &convolution);

  for (int pixel = 0; pixel < (int)where.size(); pixel++)
    for (int o = 0; o < outputs; o++) {
      float expected = where[pixel] ? 0 : before[pixel * outputs + o];
      for (int tap = 0; tap < k * k && where[pixel]; tap++) {
        const int y = pixel / out.map.width * step + tap / k - k / 2;
        const int x = pixel % out.map.width * step + tap % k - k / 2;
        for (int i = 0; i < inputs && y >= 0 && y < height && x >= 0 && x < width; i++) {
          const bool weight = weights[o * bytes + tap * stride + i / 8] >> i % 8 & 1;
          expected += (in.map.at(y, x)[i] > thresholds[i]) == weight ? 1 : -1;
        }
      }
      if (out.values[pixel * outputs + o] != expected) return false;
    }
  return true;
}

// tests/test_bits.py checks their values. Here they only have to stay inside their buffers.
static void run_the_other_kernels() {
  const int height = between(1, 9), width = between(1, 21), outputs = 8 * between(1, 2);
  Buffer image(height, width, 3), out(height, width, outputs), wide(height, width, 2 * outputs);
  Buffer half((height + 1) / 2, (width + 1) / 2, outputs), state(height, width, outputs);
  std::vector<float> planes(4 * height * width), weights(27 * outputs, 0.1f), ones(outputs, 1);
  interleave(planes.data(), &image.map);
  const Convolution convolution{out.map, 3, 1, between(0, 2), weights.data(), ones.data(), ones.data(),
                                ones.data(), ones.data(), ones.data(), wide.map, state.map, nullptr, 0};
  convolve_floats(&image.map, &convolution);
  halve(&out.map, &half.map);
  std::vector<uint8_t> bits((height + 2) * (width + 2) * outputs / 8);
  const Packing one{{bits.data(), height, width, outputs / 8}, 0, ones.data()}, both[] = {one, one};
  pack(&half.map, both, 2);
  reset_state(&out.map, &state.map);
  update_state(&out.map, &out.map, &state.map);
  present(&out.map, &image.map, planes.data());
}

int main() {
  for (int trial = 0; trial < 300; trial++) {
    if (!binary_convolution_is_exact(trial)) return printf("trial %d differs\n", trial), 1;
    run_the_other_kernels();
  }
  puts("exact");
}
