/* A stand-in for libnvidia-ml.so.1, steered by the files in $STAND_IN_FOLDER.
 *
 * "<gpu>.<key>" holds what a call answers, and is read at every call, so a test can change it while
 * a job runs. With no such file the call is not supported, as many are on a GeForce. The key "fail"
 * holds an error for every call, and "fail.<function>" for one; the error -1 blocks for ever.
 * What belongs to no GPU is under "all".
 *
 * -DERA=1 leaves out the functions that old drivers lack, and -DERA=0 nearly all of them.
 */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };
enum { WRONG_VERSION = 25, BLOCK = -1, MAX_GPUS = 64 };

typedef unsigned long long u64;
typedef void *Handle;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned gpu, memory; } Use;
typedef struct { Handle device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct {
  unsigned id, scope; long long time, latency; unsigned type, status; union { unsigned ui; u64 all; } value;
} Field;
typedef struct {
  unsigned version; uint8_t cluster[16]; unsigned status, clique; uint8_t state; unsigned health;
} Fabric;

/* For the test that compares these structures with pynvml's. */
#define LAYOUT(type, field) const size_t layout_##type[] = {sizeof(type), offsetof(type, field)}
LAYOUT(Memory, used);
LAYOUT(Memory2, used);
LAYOUT(Pci, bus_id);
LAYOUT(Process, memory);
LAYOUT(Use, gpu);
LAYOUT(Event, data);
LAYOUT(Fabric, state);
LAYOUT(Field, value);

#define ALL NULL
#define INDEX(handle) ((int)(uintptr_t)(handle) - 1)
#define HANDLE(index) ((Handle)(uintptr_t)((index) + 1))
#define ENTER(gpu) do { int error = failure(gpu, __func__); if (error) return error; } while (0)

static FILE *open_key(Handle gpu, const char *key) {
  char path[4096];
  const char *folder = getenv("STAND_IN_FOLDER");
  if (gpu) snprintf(path, sizeof path, "%s/%d.%s", folder, INDEX(gpu), key);
  else snprintf(path, sizeof path, "%s/all.%s", folder, key);
  return fopen(path, "r");
}

/* Returns how many it read, or -1 if there is no file. */
static int numbers(Handle gpu, const char *key, long long *values, int most) {
  FILE *file = open_key(gpu, key);
  if (!file) return -1;
  int count = 0;
  while (count < most && fscanf(file, "%lld", &values[count]) == 1) count++;
  fclose(file);
  return count;
}

static long long number(Handle gpu, const char *key, long long otherwise) {
  numbers(gpu, key, &otherwise, 1);
  return otherwise;
}

static long long numbered(Handle gpu, const char *stem, int suffix, long long otherwise) {
  char key[64];
  snprintf(key, sizeof key, "%s%d", stem, suffix);
  return number(gpu, key, otherwise);
}

static int words(Handle gpu, const char *key, char *text, unsigned size) {
  FILE *file = open_key(gpu, key);
  if (!file) return NOT_SUPPORTED;
  text[fread(text, 1, size - 1, file)] = 0;
  fclose(file);
  return OK;
}

static int failure(Handle gpu, const char *function) {
  char key[128];
  snprintf(key, sizeof key, "fail.%s", function);
  int error = number(gpu, key, number(gpu, "fail", OK));
  while (error == BLOCK) pause();
  return error;
}

#define ANSWER(out, value) \
  do { long long v = (value); if (v < 0) return NOT_SUPPORTED; *(out) = v; return OK; } while (0)
#define GETTER(function, type, key) \
  int function(Handle gpu, type *out) { ENTER(gpu); ANSWER(out, number(gpu, key, -1)); }

int nvmlInitWithFlags(unsigned flags) { ENTER(ALL); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { ENTER(ALL); ANSWER(count, number(ALL, "count", 0)); }
int nvmlDeviceGetUUID(Handle gpu, char *s, unsigned n) { ENTER(gpu); return words(gpu, "uuid", s, n); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
  static pthread_mutex_t waking = PTHREAD_MUTEX_INITIALIZER;
  if (index >= number(ALL, "count", 0)) return INVALID_ARGUMENT;
  ENTER(HANDLE(index));
  pthread_mutex_lock(&waking);
  usleep(1000 * number(HANDLE(index), "wake_ms", 0));
  pthread_mutex_unlock(&waking);
  *gpu = HANDLE(index);
  return OK;
}

#if ERA >= 1
int nvmlSystemGetDriverVersion(char *s, unsigned n) { return words(ALL, "driver", s, n); }
int nvmlDeviceGetName(Handle gpu, char *s, unsigned n) { ENTER(gpu); return words(gpu, "name", s, n); }
GETTER(nvmlDeviceGetMinorNumber, unsigned, "minor")
GETTER(nvmlDeviceGetComputeMode, unsigned, "compute_mode")
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "throttle")
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_width")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "width")
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, unsigned, "retiring")

int nvmlDeviceGetUtilizationRates(Handle gpu, Use *use) {
  ENTER(gpu);
  ANSWER(&use->gpu, number(gpu, "use", -1));
}

int nvmlDeviceGetTemperature(Handle gpu, int sensor, unsigned *celsius) {
  ENTER(gpu);
  ANSWER(celsius, number(gpu, "heat", -1));
}

int nvmlDeviceGetMemoryInfo(Handle gpu, Memory *memory) {
  ENTER(gpu);
  memory->total = number(gpu, "total", 0);
  memory->used = number(gpu, "used", 0) + number(gpu, "reserved", 0);
  memory->free = memory->total - memory->used;
  return OK;
}

static int place(Pci *pci, long long bus) {
  if (bus < 0) return NOT_SUPPORTED;
  pci->bus = bus;
  snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
  return OK;
}

int nvmlDeviceGetPciInfo_v3(Handle gpu, Pci *pci) { ENTER(gpu); return place(pci, number(gpu, "bus", -1)); }

int nvmlDeviceGetTotalEccErrors(Handle gpu, unsigned uncorrected, unsigned lifelong, u64 *count) {
  ENTER(gpu);
  ANSWER(count, number(gpu, !uncorrected ? "corrected" : lifelong ? "lifelong_ecc" : "ecc", -1));
}

int nvmlDeviceGetRemappedRows(Handle gpu, unsigned *mild, unsigned *grave, unsigned *pending,
                              unsigned *failed) {
  long long rows[4];
  ENTER(gpu);
  if (numbers(gpu, "rows", rows, 4) != 4) return NOT_SUPPORTED;
  *mild = rows[0], *grave = rows[1], *pending = rows[2], *failed = rows[3];
  return OK;
}

int nvmlDeviceGetMigMode(Handle gpu, unsigned *current, unsigned *pending) {
  ENTER(gpu);
  *pending = number(gpu, "mig_pending", 0);
  ANSWER(current, number(gpu, "mig", -1));
}

/* The file holds a pid and its bytes for each process. */
static int processes(Handle gpu, const char *key, unsigned *count, Process *list) {
  long long values[64];
  int found = numbers(gpu, key, values, 64) / 2, room = *count;
  *count = found;
  if (found > room) return INSUFFICIENT_SIZE;
  for (int i = 0; i < found; i++) list[i] = (Process){values[2 * i], values[2 * i + 1], ~0u, ~0u};
  return OK;
}

#define LISTER(function, key) \
  int function(Handle gpu, unsigned *n, Process *list) { ENTER(gpu); return processes(gpu, key, n, list); }
LISTER(nvmlDeviceGetComputeRunningProcesses_v2, "compute")
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")

/* "link<n>" holds the bus at the far end, or -1 if the driver keeps it to itself. */
int nvmlDeviceGetNvLinkState(Handle gpu, unsigned link, unsigned *active) {
  ENTER(gpu);
  *active = numbered(gpu, "link", link, -2) != -2;
  return *active || link % 2 ? OK : NOT_SUPPORTED; /* drivers say "no link" in both ways */
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle gpu, unsigned link, Pci *pci) {
  ENTER(gpu);
  return place(pci, numbered(gpu, "link", link, -1));
}

int nvmlDeviceGetP2PStatus(Handle gpu, Handle peer, unsigned kind, unsigned *status) {
  ENTER(gpu);
  const char *key = kind == 2 ? "nvlink_p2p" : "p2p";
  ANSWER(status, numbered(gpu, key, INDEX(peer), number(gpu, key, 5)));
}

int nvmlDeviceGetTopologyCommonAncestor(Handle gpu, Handle peer, unsigned *level) {
  ENTER(gpu);
  ANSWER(level, numbered(gpu, "level", INDEX(peer), number(gpu, "level", -1)));
}

/* "xids" lists a GPU's events so far. As in the driver, none from before registration is told. */
static struct { int registered, told; } watched[MAX_GPUS];
static long long xids[4096];

int nvmlEventSetCreate(Handle *set) { *set = watched; return OK; }

int nvmlDeviceRegisterEvents(Handle gpu, u64 types, Handle set) {
  long long earlier[4096];
  char path[4096];
  ENTER(gpu);
  if (types != 8 || set != watched) return INVALID_ARGUMENT;
  int count = numbers(gpu, "xids", earlier, 4096);
  watched[INDEX(gpu)].told = count > 0 ? count : 0;
  watched[INDEX(gpu)].registered = 1;
  snprintf(path, sizeof path, "%s/%d.watched", getenv("STAND_IN_FOLDER"), INDEX(gpu));
  fclose(fopen(path, "w"));
  return OK;
}

int nvmlEventSetWait_v2(Handle set, Event *event, unsigned timeout_ms) {
  for (unsigned waited = 0;; waited += 10) {
    for (int i = 0; i < MAX_GPUS; i++) {
      if (watched[i].registered && numbers(HANDLE(i), "xids", xids, 4096) > watched[i].told) {
        *event = (Event){HANDLE(i), 8, xids[watched[i].told++], ~0u, ~0u};
        return OK;
      }
    }
    if (waited >= timeout_ms) return TIMEOUT;
    usleep(10000);
  }
}

int nvmlDeviceGetIndex(Handle gpu, unsigned *index) { ENTER(gpu); ANSWER(index, INDEX(gpu)); }
#endif

#if ERA >= 2
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, "throttle")
LISTER(nvmlDeviceGetComputeRunningProcesses_v3, "compute")
LISTER(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")
LISTER(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps")

int nvmlDeviceGetMemoryInfo_v2(Handle gpu, Memory2 *memory) {
  ENTER(gpu);
  if (memory->version != (2 << 24 | sizeof *memory)) return WRONG_VERSION;
  memory->total = number(gpu, "total", 0);
  memory->reserved = number(gpu, "reserved", 0);
  memory->used = number(gpu, "used", 0);
  memory->free = memory->total - memory->reserved - memory->used;
  return OK;
}

GETTER(nvmlDeviceGetNumaNodeId, unsigned, "own_numa_node")

/* "field<id>" holds each. */
int nvmlDeviceGetFieldValues(Handle gpu, int count, Field *fields) {
  ENTER(gpu);
  for (int i = 0; i < count; i++) {
    long long value = numbered(gpu, "field", fields[i].id, -1);
    fields[i].status = value < 0 ? NOT_SUPPORTED : OK;
    fields[i].value.ui = value < 0 ? 1 : value; /* a failed field's value means nothing */
  }
  return OK;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Handle gpu, unsigned link, unsigned *type) {
  ENTER(gpu);
  ANSWER(type, number(gpu, "far_end", 0));
}

int nvmlDeviceGetGpuFabricInfoV(Handle gpu, Fabric *fabric) {
  ENTER(gpu);
  if (fabric->version != (2 << 24 | sizeof *fabric)) return WRONG_VERSION;
  fabric->status = number(gpu, "fabric_status", OK);
  ANSWER(&fabric->state, number(gpu, "fabric", -1));
}
#endif
