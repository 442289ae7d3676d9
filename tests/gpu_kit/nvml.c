/* Stands in for the driver's management library: a card for each /dev/nvidiaN in sight.
   Every function that is not here answers "not supported". */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_FOUND = 6, NOT_LOADED = 9, TIMEOUT = 10 };
typedef intptr_t Card; /* its index, plus one */

static unsigned cards(void) {
  for (unsigned count = 0;; count++) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%u", count);
    if (access(path, F_OK)) return count;
  }
}

static int give(char *to, unsigned size, const char *format, int number) {
  snprintf(to, size, format, number);
  return OK;
}

int nvmlInit_v2(void) { return cards() ? OK : NOT_LOADED; }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return error == 3 ? "Not Supported" : "Error"; }
int nvmlSystemGetDriverVersion(char *to, unsigned size) { return give(to, size, VERSION, 0); }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = cards(), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *card) {
  return *card = index + 1, index < cards() ? OK : NOT_FOUND;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Card *card) {
  return nvmlDeviceGetHandleByIndex_v2(uuid[strlen(uuid) - 1] - '0', card);
}
int nvmlDeviceGetUUID(Card card, char *to, unsigned size) {
  return give(to, size, "GPU-00000000-0000-0000-0000-%012d", card - 1);
}
int nvmlDeviceGetName(Card card, char *to, unsigned size) { return give(to, size, "Stand-in", 0); }
int nvmlDeviceGetIndex(Card card, unsigned *index) { return *index = card - 1, OK; }
int nvmlDeviceGetMinorNumber(Card card, unsigned *minor) { return *minor = card - 1, OK; }
int nvmlDeviceIsMigDeviceHandle(Card card, unsigned *is) { return *is = 0, OK; }
int nvmlDeviceGetCudaComputeCapability(Card card, int *major, int *minor) {
  return *major = 8, *minor = 6, OK;
}
int nvmlDeviceGetMemoryInfo(Card card, unsigned long long *bytes) {
  return bytes[0] = bytes[1] = 24ULL << 30, bytes[2] = 0, OK;
}
int nvmlDeviceGetPciInfo_v3(Card card, char *info) {
  memset(info, 0, 68);
  give(info, 16, "0000:%02x:00.0", card);
  return give(info + 36, 32, "00000000:%02x:00.0", card);
}
int nvmlDeviceGetTopologyCommonAncestor(Card a, Card b, int *level) { return *level = 30, OK; }
int nvmlEventSetCreate(void **set) { return *set = set, OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceGetSupportedEventTypes(Card card, unsigned long long *kinds) {
  return *kinds = 0, OK;
}
int nvmlEventSetWait_v2(void *set, void *event, unsigned ms) { return usleep(ms * 1000), TIMEOUT; }
