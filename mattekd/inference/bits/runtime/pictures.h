// The kernels on whole pictures: taking a frame in, the guided filter, and handing the matte out.
// An image has four floats a pixel, the last of which is 0. An output is residual‖alpha.
#pragma once

#include "vectors.h"

namespace mattekd {

INLINE Pixel read(const Frame& frame, int y, int x) {
  if (frame.planes) {
    const long plane = (long)frame.height * frame.width;
    const float* red = frame.planes + (long)y * frame.width + x;
    return Pixel{red[0], red[plane], red[2 * plane]};
  }
  const uint8_t* red = frame.rgb + y * frame.stride + 3 * x;
  return __builtin_convertvector((PixelInts{red[0], red[1], red[2]}), Pixel) / 255.f;
}

INLINE void write(const Frame& frame, int y, int x, Pixel unclamped) {
  const Pixel rgba = clamp(unclamped, 0, 1);
  const long plane = (long)frame.height * frame.width, place = (long)y * frame.width + x;
  if (frame.planes) {
    UNROLL for (int c = 0; c < 4; c++) frame.result[c * plane + place] = rgba[c];
    return;
  }
  const PixelInts bytes = (PixelInts)(rgba * 255.f + ROUNDER);
  frame.alpha[place] = bytes[3];
  if (frame.foreground) UNROLL for (int c = 0; c < 3; c++)
    frame.foreground[3 * place + c] = bytes[c];
}

// The colours guide the residual, and their mean guides the alpha.
INLINE Pixel guide(Pixel rgb) { return rgb + Pixel{0, 0, 0, 1.f / 3} * (rgb[0] + rgb[1] + rgb[2]); }

template <typename Vector>
INLINE Vector mix(Vector first, Vector second, float share) {
  return (1 - share) * first + share * second;
}

static void take(const Frame& frames, const Map& images) {
  EACH_ROW for (int y = 0; y < frames.height; y++) {
    const Frame frame = frames;  // Copies, which no store can be suspected of changing.
    const Map image = images;
    for (int x = 0; x < frame.width; x++) store(image.at(y, x), read(frame, y, x));
  }
}

static void present(const Frame& frames, const Map& outputs, const Map& images) {
  EACH_ROW for (int y = 0; y < frames.height; y++) {
    const Frame frame = frames;
    const Map output = outputs, image = images;
    for (int x = 0; x < frame.width; x++)
      write(frame, y, x, load_pixel(output.at(y, x)) + load_pixel(image.at(y, x)));
  }
}

// Takes a frame in at a smaller size.
static void shrink(const Frame& frames, const Tap* rows, const Tap* columns, const Map& images) {
  EACH_ROW for (int y = 0; y < images.height; y++) {
    const Frame frame = frames;
    const Map image = images;
    const auto [top, bottom, down] = rows[y];
    for (int x = 0; x < image.width; x++) {
      const auto [left, right, across] = columns[x];
      const Pixel upper = mix(read(frame, top, left), read(frame, top, right), across);
      const Pixel lower = mix(read(frame, bottom, left), read(frame, bottom, right), across);
      store(image.at(y, x), mix(upper, lower, down));
    }
  }
}

// Under a 3x3 box of weights (tap, channel): the means of guide‖output, and covariance‖variance.
static void measure(const Map& images, const Map& outputs, const float* box, const Map& means,
                    const Map& statistics) {
  EACH_ROW for (int y = 0; y < images.height; y++) {
    const Map image = images, output = outputs;
    for (int x = 0; x < image.width; x++) {
      Pixel guides{}, values{}, products{}, squares{};
      for (int row = y - (y > 0); row <= y + 1 && row < image.height; row++)
        for (int column = x - (x > 0); column <= x + 1 && column < image.width; column++) {
          const Pixel weight = load_pixel(box + 4 * (3 * (row - y + 1) + column - x + 1));
          const Pixel colour = guide(load_pixel(image.at(row, column)));
          const Pixel value = load_pixel(output.at(row, column));
          guides += weight * colour, values += weight * value;
          products += weight * (colour * value), squares += weight * (colour * colour);
        }
      store(means.at(y, x), guides);
      store(means.at(y, x) + 4, values);
      store(statistics.at(y, x), products - guides * values);
      store(statistics.at(y, x) + 4, squares - guides * guides);
    }
  }
}

// Turns the means into lines: slope‖offset. Without learned slopes, it fits by least squares.
static void fit(const Map& statistics, const Map& slopes, const Map& means) {
  EACH_ROW for (int y = 0; y < means.height; y++)
    for (int x = 0; x < means.width; x++) {
      float *mean = means.at(y, x), *covariance = statistics.at(y, x);
      const Pixel slope = slopes.data
                              ? load_pixel(slopes.at(y, x))
                              : load_pixel(covariance) / (load_pixel(covariance + 4) + 1e-5f);
      store(mean + 4, load_pixel(mean + 4) - slope * load_pixel(mean));
      store(mean, slope);
    }
}

// Puts a lean network's nearby colours in the lines: the scene's as slopes, and the person's as
// offsets. `weighted` is scratch space.
static void keep_colours(const Map& image, const Map& output, const Map& weighted,
                         const Map& lines) {
  const auto weigh = [](Pixel colour, float share) {
    colour[3] = 1;
    return colour * (share * share * share * share + 1e-4f);
  };
  EACH_ROW for (int y = 0; y < lines.height; y++)
    for (int x = 0; x < lines.width; x++) {
      const Pixel colour = load_pixel(image.at(y, x));
      const Pixel person = clamp(load_pixel(output.at(y, x)) + colour, 0, 1);
      store(weighted.at(y, x), weigh(colour, 1 - person[3]));
      store(weighted.at(y, x) + 4, weigh(person, person[3]));
    }
  EACH_ROW for (int y = 0; y < lines.height; y++)
    for (int x = 0; x < lines.width; x++) {
      Floats sums{};
      for (int row = y > 2 ? y - 2 : 0; row <= y + 2 && row < lines.height; row++)
        for (int column = x > 2 ? x - 2 : 0; column <= x + 2 && column < lines.width; column++)
          sums += load(weighted.at(row, column));
      UNROLL for (int c = 0; c < 3; c++) {
        lines.at(y, x)[c] = sums[c] / sums[3];
        lines.at(y, x)[c + 4] = sums[c + 4] / sums[7];
      }
    }
}

// Enlarges the lines to the frame's size, and hands out what they make of the frame. With `lean`,
// the foreground follows from the colours of `keep_colours`, as in mattekd/lifting.py.
static void lift(const Frame& frames, const Tap* rows, const Tap* columns, const Map& lines,
                 bool lean) {
  EACH_ROW for (int y = 0; y < frames.height; y++) {
    const Frame frame = frames;
    const auto [top, bottom, down] = rows[y];
    const float *upper = lines.at(top, 0), *lower = lines.at(bottom, 0);
    for (int x = 0; x < frame.width;) {
      const int left = columns[x].first, right = columns[x].second;
      const Floats first = mix(load(upper + LANES * left), load(lower + LANES * left), down);
      const Floats second = mix(load(upper + LANES * right), load(lower + LANES * right), down);
      for (; x < frame.width && columns[x].first == left; x++) {
        const Floats line = mix(first, second, columns[x].share);
        const Pixel slope{line[0], line[1], line[2], line[3]};
        const Pixel offset{line[4], line[5], line[6], line[7]};
        const Pixel colour = read(frame, y, x);
        Pixel result = slope * guide(colour) + offset + colour;
        if (lean) {
          const Pixel alpha = clamp(result[3] - Pixel{}, 0, 1);
          result = offset + alpha * (colour - slope - alpha * (offset - slope));
          result[3] = alpha[3];
        }
        write(frame, y, x, result);
      }
    }
  }
}

}  // namespace mattekd
