// Stands in for libcuda.so.1 and libamdhip64.so. Device memory is the host's, and a launch goes to a hook.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef int (*Hook)(const char *name, const unsigned *sizes, void *stream, void *parameters, size_t bytes);

Hook hook;
int start_status, current, major = 9, minor, shared_limit = 232448, allocations, copies, waits;
// With no units set, the GPU has those of its architecture's record.
int units, chiplets = 8, version = 60300000, shared_per_unit = 233472, refusals;
char architecture[64] = "gfx942:sramecc+:xnack-", product[64] = "NVIDIA mock";
// The device's clock. Only a hook moves it.
double microseconds;
static int pushed[16], depth;

// For a process that a test cannot reach into.
static int is_asked(const char *fault) { return !strcmp(getenv("MOCK_FAULT") ?: "", fault); }

// A graph is a list of launches, copies and fills. A fill has a `width`.
struct node { char *kernel; unsigned sizes[7], word, width; void *from, *to; size_t bytes; };
static struct graph { int count; struct node nodes[256]; } *capture;
int graphs, captures;

static struct node *add_node(void *from, void *to, size_t bytes) {
  struct node *node = &capture->nodes[capture->count++];
  *node = (struct node){.from = from, .to = to, .bytes = bytes};
  return node;
}

static int run_node(struct node *node, void *stream) {
  if (node->kernel) return hook(node->kernel, node->sizes, stream, node->from, node->bytes);
  if (!node->width) memcpy(node->to, node->from, node->bytes);
  for (size_t at = 0; node->width && at < node->bytes; at += node->width) memcpy(node->to + at, &node->word, node->width);
  return 0;
}

static int queue(struct node node) {
  if (!capture) return run_node(&node, 0);
  *add_node(0, 0, 0) = node;
  return 0;
}

static int fill(void *to, unsigned word, unsigned width, size_t count) {
  return queue((struct node){.to = to, .word = word, .width = width, .bytes = width * count});
}

static int launch(char *name, unsigned *sizes, void *stream, void **parameters, void **extra, size_t end) {
  if (parameters || (size_t)extra[0] != 1 || (size_t)extra[2] != 2 || (size_t)extra[4] != end) return 1;
  if (is_asked("crash")) fprintf(stderr, "Memory access fault in %s\n", getenv("IREE_HIP_DYLIB_PATH") + 5), abort();
  while (is_asked("hang")) pause();
  if (capture) {
    size_t bytes = *(size_t *)extra[3];
    struct node *node = add_node(memcpy(malloc(bytes), extra[1], bytes), 0, bytes);
    node->kernel = name;
    memcpy(node->sizes, sizes, sizeof node->sizes);
    return 0;
  }
  return hook ? hook(name, sizes, stream, extra[1], *(size_t *)extra[3]) : 0;
}

// Pages are taken only when touched, so a test can have more memory than the machine. The size goes in front.
static int allocate(void **pointer, size_t size) {
  if (capture) return 900;
  size_t *start = mmap(0, size + 256, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 2;
  *start = size + 256;
  *pointer = (char *)start + 256;
  allocations++;
  return 0;
}

static int release(char *pointer) {
  allocations--;
  return munmap(pointer - 256, *(size_t *)(pointer - 256));
}

#define BOTH(cuda, hip, parameters, body) int cuda parameters body int hip parameters body
#define LAUNCH(name, end, threads)                                                                    \
  int name(char *function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, \
           unsigned shared, void *stream, void **parameters, void **extra) {                       \
    if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535) return 1;                       \
    if ((size_t)x * bx > threads) return 9;                                                        \
    return launch(function, (unsigned[]){x, y, z, bx, by, bz, shared}, stream, parameters, extra, end); \
  }

// HIP counts a grid's threads in 32 bits, and answers hipErrorInvalidConfiguration beyond.
LAUNCH(cuLaunchKernel, 0, SIZE_MAX)
LAUNCH(hipModuleLaunchKernel, 3, UINT32_MAX)
BOTH(cuInit, hipInit, (unsigned flags), { return is_asked("no device") ? 100 : start_status; })
BOTH(cuDeviceGetCount, hipGetDeviceCount, (int *count), { *count = 2; return 0; })
BOTH(cuDriverGetVersion, hipRuntimeGetVersion, (int *value), { *value = version; return 0; })
BOTH(cuModuleGetFunction, hipModuleGetFunction, (char **function, void *module, char *name),
     { *function = strdup(name); return 0; })
BOTH(cuMemAlloc_v2, hipMalloc, (void **pointer, size_t size), { return allocate(pointer, size); })
BOTH(cuMemFree_v2, hipFree, (void *pointer), { return release(pointer); })
BOTH(cuMemcpyHtoD_v2, hipMemcpyHtoD, (void *to, void *from, size_t size), { copies++; memcpy(to, from, size); return 0; })
BOTH(cuMemcpyDtoH_v2, hipMemcpyDtoH, (void *to, void *from, size_t size), { copies++; memcpy(to, from, size); return 0; })
BOTH(cuStreamSynchronize, hipStreamSynchronize, (void *stream), { waits++; return 0; })
BOTH(cuCtxSynchronize, hipDeviceSynchronize, (void), { return 0; })
// A large fill is a flush of the cache, which nothing reads.
BOTH(cuMemsetD8Async, hipMemsetD8Async, (void *to, unsigned char byte, size_t size, void *stream),
     { return size < 1 << 26 ? fill(to, byte, 1, size) : 0; })
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void *to, void *from, size_t size, void *stream),
     { return queue((struct node){.from = from, .to = to, .bytes = size}); })
BOTH(cuEventCreate, hipEventCreateWithFlags, (double **event, unsigned flags), { *event = malloc(8); return 0; })
BOTH(cuEventRecord, hipEventRecord, (double *event, void *stream), { *event = microseconds; return 0; })
BOTH(cuEventElapsedTime, hipEventElapsedTime, (float *milliseconds, double *start, double *end),
     { *milliseconds = (*end - *start) / 1000; return 0; })

int cuModuleLoadData(void **module, char *image) {
  *module = image;
  return strstr(image, ".target sm_80") || (strstr(image, ".target sm_90a") && major == 9 && !minor) ? 0 : 218;
}
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 16 ? units : which == 75 ? major : which == 76 ? minor
         : which == 81 ? shared_per_unit : which == 97 ? shared_limit : 0;
  return 0;
}
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, product, size); return 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { *context = 100 + device; return 0; }
int cuCtxPushCurrent_v2(size_t context) { pushed[depth++] = current; current = context - 100; return 0; }
int cuCtxPopCurrent_v2(void **context) { current = pushed[--depth]; return 0; }
int cuFuncSetAttribute(void *function, int which, int value) { return 0; }
int cuMemsetD16Async(void *to, unsigned short word, size_t count, void *stream) { return fill(to, word, 2, count); }
int cuMemsetD32Async(void *to, unsigned word, size_t count, void *stream) { return fill(to, word, 4, count); }
int cuStreamCreate(size_t *stream, unsigned flags) { *stream = 77; return 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) { capture = calloc(1, sizeof *capture); captures++; return 0; }
int cuStreamEndCapture(void *stream, struct graph **graph) { *graph = capture; capture = 0; return 0; }
int cuGraphInstantiateWithFlags(void **executable, void *graph, size_t flags) { *executable = graph; graphs++; return 0; }
int cuGraphDestroy(void *graph) { return 0; }
int cuGraphExecDestroy(void *executable) { graphs--; return 0; }
int cuGraphLaunch(struct graph *graph, void *stream) {
  int status = 0;
  for (int number = 0; number < graph->count && !status; number++) status = run_node(&graph->nodes[number], stream);
  return status;
}
int cuGetErrorString(int status, const char **text) { *text = "the mock says no"; return 0; }

int hipModuleLoadData(void **module, char *image) { *module = image; return memcmp(image, "\177ELF", 4) ? 200 : 0; }
int hipGetDevice(int *device) { *device = current; return 0; }
int hipDeviceGetAttribute(int *value, int which, int device) {
  if (which == 10018 && version < 70000000) return ++refusals, 1;
  *value = which == 63 ? units : which == 74 ? shared_limit : which == 10018 ? chiplets : 0;
  return 0;
}
int hipSetDevice(int device) { current = device; return 0; }
int hipGetDevicePropertiesR0600(char *properties, int device) {
  strcpy(properties, "AMD Radeon Graphics");
  strcpy(properties + 1160, architecture);
  return 0;
}
const char *hipGetErrorString(int status) { return "the mock says no"; }
