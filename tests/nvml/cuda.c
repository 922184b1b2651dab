/* A stand-in for the three calls of libcuda.so.1 that name a device. It reads the files of nvml.c,
 * and like the driver it gives no number to a GPU that has failed.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, NO_DEVICE = 100, INVALID_DEVICE, MAX_GPUS = 64 };

static char usable[MAX_GPUS][64], *visible[MAX_GPUS];
static int shown;

static int read_key(int gpu, const char *key, char *word) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.%s", getenv("STAND_IN_FOLDER"), gpu, key);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  int found = fscanf(file, "%63s", word) == 1;
  fclose(file);
  return found;
}

int cuInit(unsigned flags) {
  char error[64], list[4096];
  int count = 0;
  for (int gpu = 0; gpu < MAX_GPUS && read_key(gpu, "uuid", usable[count]); gpu++)
    count += !read_key(gpu, "fail", error);
  const char *given = getenv("CUDA_VISIBLE_DEVICES");
  snprintf(list, sizeof list, "%s", given ? given : "");
  shown = 0;
  for (char *entry = strtok(list, ","); entry; entry = strtok(NULL, ",")) {
    int i = 0;
    while (i < count && (*entry == 'G' ? strcmp(entry, usable[i]) : atoi(entry) != i)) i++;
    if (i == count) break;
    visible[shown++] = usable[i];
  }
  return shown ? OK : NO_DEVICE;
}

int cuDeviceGet(int *device, int number) {
  *device = number;
  return number < shown ? OK : INVALID_DEVICE;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
  const char *digits = visible[device] + strlen("GPU-");
  for (int i = 0; i < 16; i++, digits += 2) {
    digits += *digits == '-';
    sscanf(digits, "%2hhx", &bytes[i]);
  }
  return OK;
}
