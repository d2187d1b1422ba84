#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace mattekd {
namespace {

constexpr std::align_val_t CACHE_LINE{64};

int divide_up(int number, int divisor) { return (number + divisor - 1) / divisor; }
int round_up(int number, int multiple) { return divide_up(number, multiple) * multiple; }
Size divide_up(Size size, int by) { return {divide_up(size.height, by), divide_up(size.width, by)}; }

// Returns the lane of each channel, when each of these runs of channels begins at a multiple of 8.
std::vector<int> lanes_of(const std::vector<int>& widths) {
  std::vector<int> lanes;
  for (int width : widths) {
    const int start = lanes.empty() ? 0 : round_up(lanes.back() + 1, LANES);
    for (int channel = 0; channel < width; channel++) lanes.push_back(start + channel);
  }
  return lanes;
}

int room_for(const std::vector<int>& widths) { return round_up(lanes_of(widths).back() + 1, LANES); }

std::vector<int> output_widths(const Layer& layer, const Options& options) {
  return options.halves ? std::vector(2, layer.outputs / 2) : std::vector(1, layer.outputs);
}

// Copies a row of bits so that each run of them begins at a whole byte, and returns how many are 1.
int spread_bits(const uint8_t* bits, const std::vector<int>& widths, uint8_t* to) {
  int first = 0, ones = 0;
  for (int left : widths)
    for (int count; (count = std::min(left, 8)) > 0; left -= count, first += count) {
      const int both = bits[first / 8] | bits[(first + count - 1) / 8] << 8;
      ones += __builtin_popcount(*to++ = both >> first % 8 & ((1 << count) - 1));
    }
  return ones;
}

Map wanted_channels(Map out, const Layer& layer, const Options& options) {
  if (!options.halves) out.channels = layer.outputs;
  return out;
}

}  // namespace

void Program::Free::operator()(void* buffer) const { operator delete(buffer, CACHE_LINE); }

template <typename Number>
Number* Program::zeros(size_t count) {
  void* buffer = operator new(count * sizeof(Number), CACHE_LINE);
  buffers_.push_back(std::unique_ptr<void, Free>(buffer));
  return static_cast<Number*>(memset(buffer, 0, count * sizeof(Number)));
}

void Program::run() const {
  for (const auto& step : steps_) step();
}

void Program::add(std::function<void()> step) { steps_.push_back(std::move(step)); }

Map Program::new_map(Size size, int channels, int stride) {
  if (!stride) stride = round_up(channels, LANES);
  const size_t last_pixel = (size_t(size.height) * size.width - 1) * stride;
  return {size, zeros<float>(last_pixel + round_up(stride, LANES)), channels, stride};
}

Map Program::halve(const Map& source) {
  const Map half = new_map(divide_up(source, 2), source.channels);
  add([this, source, half] { kernels_.halve(source, half); });
  return half;
}

Map Program::twice(const Map& source, Size size) {
  const Map doubled = new_map(size, source.channels);
  add([this, source, doubled] { kernels_.twice(source, doubled); });
  return doubled;
}

std::vector<Packed> Program::pack(const std::vector<Map>& maps,
                                  const std::vector<const Layer*>& layers) {
  std::vector<int> widths;
  for (const Map& map : maps) widths.push_back(map.channels);
  const Size size = maps.back();
  const int stride = round_up(room_for(widths) / 8, kernels_.granule), count = layers.size();

  std::vector<Packed> packed;
  std::array<Packing, 2> targets{};
  for (int n = 0; n < count; n++) {
    const Signs signs{size, zeros<uint8_t>((size.height + 2ul) * (size.width + 2) * stride), stride};
    packed.push_back({signs, widths});
    targets[n] = {signs, 0, spread(layers[n]->threshold, widths, INFINITY)};
  }
  for (const Map& map : maps) {
    add([this, map, targets, count] { kernels_.pack(map, targets.data(), count); });
    for (int n = 0, bytes = divide_up(map.channels, 8); n < count; n++)
      targets[n].first_byte += bytes, targets[n].thresholds += 8 * bytes;
  }
  return packed;
}

Map Program::convolve(const Packed& source, const Layer& layer, const Options& options) {
  Convolution convolution = describe(source.signs, layer, options);
  const std::vector<int> lanes = lanes_of(output_widths(layer, options));
  const int inputs = layer.threshold.size(), taps = layer.side * layer.side;
  const int outputs = convolution.out.channels, stride = source.signs.stride;

  std::vector<uint8_t> bits(round_up(outputs, BLOCK) * taps * stride);
  float *padding = zeros<float>(taps * outputs), *scale = zeros<float>(outputs);
  float* offset = zeros<float>(outputs);
  // The kernel counts the d signs that differ, and the dot product of n signs is n − 2d. In the
  // padding it has counted the ones of the weights, where a zero would give half of n.
  for (int output = 0; output < layer.outputs; output++) {
    const int lane = lanes[output];
    for (int tap = 0; tap < taps; tap++) {
      const uint8_t* row = &layer.bits[(output * taps + tap) * divide_up(inputs, 8)];
      const int ones = spread_bits(row, source.widths, &bits[(lane * taps + tap) * stride]);
      padding[tap * outputs + lane] = inputs / 2.f - ones;
    }
    scale[lane] = -2 * layer.scale[output];
    offset[lane] = layer.offset[output] + double(layer.scale[output]) * taps * inputs;
  }
  uint8_t* arranged = zeros<uint8_t>(bits.size() * kernels_.expansion);
  kernels_.arrange(bits.data(), round_up(outputs, BLOCK), taps * stride, arranged);

  convolution.weights = arranged, convolution.padding = padding;
  convolution.scale = scale, convolution.offset = offset;
  add([this, in = source.signs, convolution] { kernels_.convolve_signs(in, convolution); });
  return wanted_channels(convolution.out, layer, options);
}

Map Program::convolve_floats(const Map& source, const Layer& layer, const Options& options) {
  Convolution convolution = describe(source, layer, options);
  const int outputs = convolution.out.channels, each = layer.weights.size() / layer.outputs;
  float* weights = zeros<float>(each * outputs);
  for (int output = 0; output < layer.outputs; output++)
    for (int n = 0; n < each; n++) weights[n * outputs + output] = layer.weights[output * each + n];

  convolution.weights = weights, convolution.padding = spread(layer.padding, {source.channels});
  convolution.scale = spread(layer.scale, {layer.outputs});
  convolution.offset = spread(layer.offset, {layer.outputs});
  add([this, source, convolution] { kernels_.convolve_floats(source, convolution); });
  return wanted_channels(convolution.out, layer, options);
}

Map Program::convolve_signs(const std::vector<Map>& maps, const Layer& layer,
                            const Options& options) {
  return convolve(pack(maps, {&layer})[0], layer, options);
}

// The filler goes into the spare lanes, and into all of them if there are no values.
float* Program::spread(const std::vector<float>& values, const std::vector<int>& widths,
                       float filler) {
  const std::vector<int> lanes = lanes_of(widths);
  float* spread = zeros<float>(room_for(widths));
  std::fill_n(spread, room_for(widths), filler);
  for (size_t channel = 0; channel < values.size(); channel++)
    spread[lanes[channel]] = values[channel];
  return spread;
}

// Fills in what binary and float convolutions have in common.
Convolution Program::describe(Size input, const Layer& layer, const Options& options) {
  const std::vector<int> widths = output_widths(layer, options);
  Convolution c{};
  c.out = options.out.data ? options.out : new_map(divide_up(input, options.step), room_for(widths));
  c.out.channels = room_for(widths);
  c.kernel = layer.side, c.step = options.step, c.activation = options.activation;
  c.slope = spread(layer.slope, widths, 1), c.after = spread(layer.after, widths);
  c.shortcut = options.shortcut, c.addend = options.addend;
  c.where = options.where, c.gated = options.gated;
  return c;
}

std::array<Map, 2> halves_of(const Map& output, const Layer& layer) {
  const int half = layer.outputs / 2;
  return {Map{output, output.data, half, output.stride},
          Map{output, output.data + output.channels / 2, half, output.stride}};
}

}  // namespace mattekd
