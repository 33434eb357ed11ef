// A stand-in for libcuda, compiled against the real cuda.h. Device memory is host memory, and a
// launch goes to a callback. A copy, wait or allocation during a capture fails.
#include <cuda.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#undef cuEventElapsedTime

struct CUmod_st { std::string image; };
struct CUfunc_st { std::string image, name; };
struct Launch { CUfunction function; unsigned grid[3], threads; std::vector<uint64_t> arguments; };
struct CUgraph_st { std::vector<Launch> launches; };

static CUgraph capturing;
static std::map<CUdeviceptr, size_t> allocations;

extern "C" {
int (*count_parameters)(const char *image, const char *name);
int (*run_kernel)(const char *image, const char *name, const unsigned *grid, unsigned threads, const uint64_t *);
void (*log_call)(const char *name);
size_t free_memory;
int capability, driver_version, live_allocations, early_launches;
}

#define OUTSIDE_CAPTURE() log_call(__func__); if (capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define DONE return CUDA_SUCCESS

extern "C" {
CUresult cuInit(unsigned) { return capability ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { *version = driver_version; DONE; }
CUresult cuGetErrorString(CUresult status, const char **text) { *text = status == CUDA_ERROR_NO_DEVICE ? "no device" : "failed"; DONE; }
CUresult cuDeviceGet(CUdevice *device, int) { *device = 0; DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else return CUDA_ERROR_INVALID_VALUE;
    DONE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { *context = (CUcontext)8; DONE; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { DONE; }
CUresult cuCtxSetCurrent(CUcontext context) { return context == (CUcontext)8 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { *stream = (CUstream)16; return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuStreamDestroy(CUstream) { DONE; }
CUresult cuStreamSynchronize(CUstream) { OUTSIDE_CAPTURE(); DONE; }
CUresult cuMemGetInfo(size_t *free, size_t *total) { *free = free_memory, *total = 2 * free_memory; DONE; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    OUTSIDE_CAPTURE();
    *address = (CUdeviceptr)mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    allocations[*address] = size, live_allocations++;
    DONE;
}
CUresult cuMemFree(CUdeviceptr address) { munmap((void *)address, allocations.at(address)), live_allocations--; DONE; }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream) {
    return value || allocations.at(address) != size ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;  // new pages are zero
}
CUresult cuMemHostRegister(void *, size_t, unsigned) { DONE; }
CUresult cuMemHostUnregister(void *) { DONE; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream) { OUTSIDE_CAPTURE(); memcpy((void *)to, from, size); DONE; }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream) { OUTSIDE_CAPTURE(); memcpy(to, (void *)from, size); DONE; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = new CUmod_st{(const char *)image}; DONE; }
CUresult cuModuleUnload(CUmodule module) { delete module; DONE; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { *function = new CUfunc_st{module->image, name}; DONE; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int) {
    return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    unsigned x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ, threads = config->blockDimX;
    if (!capturing || !x || !y || !z || y > 65535 || z > 65535 || config->blockDimY * config->blockDimZ != 1 || config->hStream != (CUstream)16 || extra)
        return CUDA_ERROR_INVALID_VALUE;
    if (config->numAttrs) {
        if (config->attrs->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || config->attrs->value.programmaticStreamSerializationAllowed != 1)
            return CUDA_ERROR_INVALID_VALUE;
        early_launches++;
    }
    Launch launch{function, {x, y, z}, threads};
    for (int i = 0, count = count_parameters(function->image.c_str(), function->name.c_str()); i < count; i++)
        launch.arguments.push_back(*(uint64_t *)parameters[i]);
    capturing->launches.push_back(launch);
    DONE;
}
CUresult cuEventCreate(CUevent *event, unsigned) { *event = (CUevent)24; DONE; }
CUresult cuEventDestroy(CUevent) { DONE; }
CUresult cuEventRecordWithFlags(CUevent, CUstream, unsigned flags) { return flags == CU_EVENT_RECORD_EXTERNAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuEventElapsedTime(float *milliseconds, CUevent, CUevent) { *milliseconds = 1; DONE; }
CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode mode) {
    OUTSIDE_CAPTURE();
    capturing = new CUgraph_st;
    return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamEndCapture(CUstream, CUgraph *graph) { *graph = capturing, capturing = nullptr; DONE; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) { *executable = (CUgraphExec) new CUgraph_st(*graph); DONE; }
CUresult cuGraphDestroy(CUgraph graph) { delete graph; DONE; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { delete (CUgraph)graph; DONE; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
    OUTSIDE_CAPTURE();
    for (auto &each : ((CUgraph)graph)->launches)
        if (run_kernel(each.function->image.c_str(), each.function->name.c_str(), each.grid, each.threads, each.arguments.data()))
            return CUDA_ERROR_LAUNCH_FAILED;
    DONE;
}
}
