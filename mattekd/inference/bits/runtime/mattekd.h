/* Matting video with a .bits file, from C or C++. docs/deploying.md is the manual. */
#ifndef MATTEKD_H
#define MATTEKD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A network and its memory of one clip. One thread at a time may use it. */
typedef struct mattekd_model mattekd_model;

typedef enum mattekd_status {
  MATTEKD_OK = 0,
  MATTEKD_BAD_ARGUMENT = 1,
  MATTEKD_CANNOT_READ = 2,
  MATTEKD_DAMAGED_FILE = 3,
  MATTEKD_NEWER_FILE = 4,
  MATTEKD_OUT_OF_MEMORY = 5
} mattekd_status;

/* Returns one line that explains the calling thread's last failure. It lasts until the next one. */
const char* mattekd_error(void);

/* Reads and checks a .bits file. On failure, *model is NULL. */
mattekd_status mattekd_open(const char* path, mattekd_model** model);

/* Mattes the clip's next frame.
 *
 * rgb         three bytes a pixel, with `stride` bytes from one row to the next
 * ratio       the network sees the frame shrunk by this factor, of at most 1; 0 chooses the factor
 *             that shrinks the long side to mattekd_frame_size()
 * alpha       receives width * height bytes, from 0 for the background to 255 for the person
 * foreground  receives width * height * 3 bytes of the person's colours; it may be NULL
 *
 * If the shrunken frame has another size than the last one, a new clip begins. */
mattekd_status mattekd_matte(mattekd_model* model, const uint8_t* rgb, int width, int height,
                             size_t stride, double ratio, uint8_t* alpha, uint8_t* foreground);

/* The same for values from 0 to 1, in planes of width * height: three are read, and four written. */
mattekd_status mattekd_matte_floats(mattekd_model* model, const float* rgb, int width, int height,
                                    double ratio, float* rgba);

/* Returns the long side, in pixels, at which the network works best. */
int mattekd_frame_size(const mattekd_model* model);

/* Sets how many threads share a frame. The default, 0, leaves the choice to OpenMP. */
mattekd_status mattekd_set_threads(mattekd_model* model, int count);

/* Forgets the frames so far. Call it between clips. */
void mattekd_reset(mattekd_model* model);

/* Frees the model, which may be NULL. */
void mattekd_close(mattekd_model* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
