/* Reads raw RGB frames from standard input, and writes their alphas to standard output:
 *
 *   ffmpeg -i talk.mp4 -s 1280x720 -f rawvideo -pix_fmt rgb24 - | matte student.bits 1280 720 |
 *     ffmpeg -f rawvideo -pix_fmt gray -s 1280x720 -r 30 -i - alpha.mp4
 */
#include <mattekd.h>
#include <stdio.h>
#include <stdlib.h>

/* Returns what went wrong, or NULL. */
static const char* matte_all(mattekd_model* model, int width, int height, double ratio) {
  const size_t pixels = (size_t)width * height;
  uint8_t *rgb = malloc(3 * pixels), *alpha = malloc(pixels);
  const char* error = rgb && alpha ? NULL : "Out of memory.";
  size_t count;
  while (!error && (count = fread(rgb, 1, 3 * pixels, stdin)) > 0) {
    if (count < 3 * pixels)
      error = "The input ends inside a frame. Are the width and the height right?";
    else if (mattekd_matte(model, rgb, width, height, 3 * width, ratio, alpha, NULL) != MATTEKD_OK)
      error = mattekd_error();
    else if (fwrite(alpha, 1, pixels, stdout) < pixels || fflush(stdout))
      error = "Cannot write the output.";
  }
  free(rgb);
  free(alpha);
  return ferror(stdin) ? "Cannot read the input." : error;
}

int main(int argc, char** argv) {
  const int width = argc > 3 ? atoi(argv[2]) : 0, height = argc > 3 ? atoi(argv[3]) : 0;
  const double ratio = argc > 4 ? atof(argv[4]) : 0; /* 0 lets the model choose. */
  if (argc > 5 || width < 1 || height < 1 || width > 16384 || height > 16384) {
    fputs("Usage: matte STUDENT.bits WIDTH HEIGHT [RATIO] < RGB_FRAMES > ALPHA_FRAMES\n", stderr);
    return 2;
  }
  mattekd_model* model;
  const mattekd_status status = mattekd_open(argv[1], &model);
  const char* error = status == MATTEKD_OK ? matte_all(model, width, height, ratio) : mattekd_error();
  if (error) fprintf(stderr, "%s\n", error);
  mattekd_close(model);
  return error ? 1 : 0;
}
