// The C API: checking its arguments, and turning exceptions into codes.
#include "mattekd.h"

#include <algorithm>
#include <cstdio>
#include <memory>

#include "failure.h"
#include "network.h"

#ifdef _OPENMP
#include <omp.h>
#endif

using namespace mattekd;

struct mattekd_model {
  const Kernels& kernels;
  const File file;
  int threads = 0;
  std::unique_ptr<Network> network = nullptr;  // For the size of the last frame.
};

namespace {

constexpr int LONGEST_SIDE = 1'000'000, MOST_PIXELS = 120'000'000;
thread_local char last_error[1024];

template <typename Work>
mattekd_status guarded(Work work) {
  const auto fail = [](mattekd_status status, const char* message) {
    snprintf(last_error, sizeof last_error, "%s", message);
    return status;
  };
  try {
    work();
    return MATTEKD_OK;
  } catch (const Failure& failure) {
    return fail(failure.status, failure.message.c_str());
  } catch (const std::bad_alloc&) {
    return fail(MATTEKD_OUT_OF_MEMORY, "Out of memory. Ask for smaller frames, or a lower ratio.");
  }
}

void require(bool holds, const char* message) {
  if (!holds) throw Failure{MATTEKD_BAD_ARGUMENT, message};
}

void matte(mattekd_model& model, const Frame& frame, double ratio) {
  const int long_side = std::max(frame.height, frame.width);
  require(frame.height > 0 && frame.width > 0, "A frame's width and height must be at least 1.");
  require(long_side <= LONGEST_SIDE && int64_t{frame.height} * frame.width <= MOST_PIXELS,
          "A frame has at most 120 million pixels, and a side at most one million.");
  require(frame.planes || frame.stride >= size_t{3} * frame.width,
          "The stride must be at least three times the width.");
  require(0 <= ratio && ratio <= 1, "The ratio must be between 0 and 1.");
  if (ratio == 0) ratio = std::min(double(model.file.frame_size) / long_side, 1.);
  ratio = safe_ratio(frame, ratio);
  const Size size{int(frame.height * ratio), int(frame.width * ratio)};
  require(size.height > 0 && size.width > 0, "The ratio shrinks a side of the frame to nothing.");

  if (!model.network || !(model.network->size() == size)) {
    model.network.reset();  // First, so that the two never take memory together.
    const auto build = model.file.is_small ? bimobilenet_small : bimobilenet;
    model.network = build(model.file.layers, model.kernels, size);
  }
#ifdef _OPENMP
  threads = model.threads ? model.threads : omp_get_max_threads();
#endif
  model.network->matte(frame, ratio);
}

}  // namespace

const char* mattekd_error(void) { return last_error; }

mattekd_status mattekd_open(const char* path, mattekd_model** model) {
  return guarded([&] {
    if (model) *model = nullptr;
    require(path && model, "The path and the model must not be NULL.");
    *model = new mattekd_model{choose_kernels(), read_file(path)};
  });
}

mattekd_status mattekd_matte(mattekd_model* model, const uint8_t* rgb, int width, int height,
                             size_t stride, double ratio, uint8_t* alpha, uint8_t* foreground) {
  return guarded([&] {
    require(model && rgb && alpha, "The model, the frame and the alpha must not be NULL.");
    matte(*model, {{height, width}, rgb, stride, foreground, alpha}, ratio);
  });
}

mattekd_status mattekd_matte_floats(mattekd_model* model, const float* rgb, int width, int height,
                                    double ratio, float* rgba) {
  return guarded([&] {
    require(model && rgb && rgba, "The model, the frame and the result must not be NULL.");
    Frame frame{{height, width}};
    frame.planes = rgb, frame.result = rgba;
    matte(*model, frame, ratio);
  });
}

int mattekd_frame_size(const mattekd_model* model) { return model ? model->file.frame_size : 0; }

mattekd_status mattekd_set_threads(mattekd_model* model, int count) {
  return guarded([&] {
    require(model, "The model must not be NULL.");
    require(0 <= count && count <= 1024, "The number of threads must be between 0 and 1024.");
    model->threads = count;
  });
}

void mattekd_reset(mattekd_model* model) {
  if (model && model->network) model->network->reset();
}

void mattekd_close(mattekd_model* model) { delete model; }
