// A stand-in for libcuda, compiled against the real cuda.h. Device memory is host memory, and a
// launch goes to a callback. A copy, wait or allocation during a capture fails.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <vector>

// The runtime uses the names that CUDA 12 has.
#undef cuEventElapsedTime
#undef cuGraphAddNode
#undef cuStreamUpdateCaptureDependencies

struct CUmod_st { std::string image; };
struct CUfunc_st { std::string image, name; };
struct CUgraph_st;
// With no function, it runs `body` if the condition that its first argument points at is set.
struct Launch { CUfunction function; unsigned grid[3], threads; std::vector<uint64_t> arguments; CUgraph body; };
struct CUgraph_st { std::vector<Launch> launches; };
struct CUstream_st { CUgraph capturing; };

static int captures;
static thread_local int contexts;
static std::map<CUdeviceptr, size_t> allocations;

extern "C" {
int (*count_parameters)(const char *image, const char *name);
int (*run_kernel)(const char *image, const char *name, const unsigned *grid, unsigned threads, const uint64_t *);
void (*log_call)(const char *name);
size_t free_memory;
int capability, driver_version, device_count, last_device, live_allocations, live_graphs, early_launches;
int context_depth() { return contexts; }
}

#define OUTSIDE_CAPTURE() log_call(__func__); if (!contexts) return CUDA_ERROR_INVALID_CONTEXT; if (captures) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define DONE return CUDA_SUCCESS

extern "C" {
CUresult cuInit(unsigned) { return capability ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { *version = driver_version; DONE; }
CUresult cuGetErrorString(CUresult status, const char **text) { *text = status == CUDA_ERROR_NO_DEVICE ? "no device" : "failed"; DONE; }
CUresult cuDeviceGetCount(int *count) { *count = device_count; DONE; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = last_device = number; DONE; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "Emulated %d", device); DONE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else return CUDA_ERROR_INVALID_VALUE;
    DONE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { *context = (CUcontext)8; DONE; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { DONE; }
CUresult cuCtxPopCurrent(CUcontext *) { contexts--; DONE; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts++; return context == (CUcontext)8 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { *stream = new CUstream_st{}; return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuStreamDestroy(CUstream stream) { delete stream; DONE; }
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
    CUgraph capturing = config->hStream->capturing;
    if (!capturing || !x || !y || !z || y > 65535 || z > 65535 || config->blockDimY * config->blockDimZ != 1 || extra)
        return CUDA_ERROR_INVALID_VALUE;
    if (config->numAttrs) {
        if (capturing->launches.empty() || !capturing->launches.back().function) return CUDA_ERROR_INVALID_VALUE;
        if (config->attrs->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || config->attrs->value.programmaticStreamSerializationAllowed != 1)
            return CUDA_ERROR_INVALID_VALUE;
        early_launches++;
    }
    Launch launch{function, {x, y, z}, threads};
    for (int i = 0, count = function->name == "set_condition" ? 2 : count_parameters(function->image.c_str(), function->name.c_str()); i < count; i++)
        launch.arguments.push_back(*(uint64_t *)parameters[i]);
    capturing->launches.push_back(launch);
    DONE;
}
CUresult cuEventCreate(CUevent *event, unsigned) { *event = (CUevent)24; DONE; }
CUresult cuEventDestroy(CUevent) { DONE; }
CUresult cuEventRecordWithFlags(CUevent, CUstream, unsigned flags) { return flags == CU_EVENT_RECORD_EXTERNAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuEventElapsedTime(float *milliseconds, CUevent, CUevent) { *milliseconds = 1; DONE; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    OUTSIDE_CAPTURE();
    return cuStreamBeginCaptureToGraph(stream, new CUgraph_st, nullptr, nullptr, 0, mode);
}
CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUstreamCaptureMode mode) {
    stream->capturing = graph, captures++;
    return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *graph, const CUgraphNode **, size_t *) { *graph = stream->capturing; DONE; }
CUresult cuStreamUpdateCaptureDependencies(CUstream, CUgraphNode *, size_t, unsigned flags) { return flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *handle, CUgraph, CUcontext, unsigned, unsigned) { *handle = (uint64_t) new int; DONE; }
CUresult cuGraphAddNode(CUgraphNode *, CUgraph graph, const CUgraphNode *, size_t, CUgraphNodeParams *node) {
    auto &test = node->conditional;
    if (node->type != CU_GRAPH_NODE_TYPE_CONDITIONAL || test.type != CU_GRAPH_COND_TYPE_IF || test.size != 1 || test.ctx != (CUcontext)8 || node->reserved2)
        return CUDA_ERROR_INVALID_VALUE;
    test.phGraph_out = new CUgraph(new CUgraph_st);
    graph->launches.push_back({nullptr, {}, 0, {test.handle}, *test.phGraph_out});
    DONE;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { *graph = stream->capturing, stream->capturing = nullptr, captures--; DONE; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) { *executable = (CUgraphExec) new CUgraph_st(*graph), live_graphs++; DONE; }
CUresult cuGraphDestroy(CUgraph graph) { delete graph; DONE; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { delete (CUgraph)graph, live_graphs--; DONE; }
static bool fails(CUgraph graph) {
    for (auto &each : graph->launches) {
        uint64_t *given = each.arguments.data();
        if (!each.function) {
            if (*(int *)given[0] && fails(each.body)) return true;
        } else if (each.function->name == "set_condition") *(int *)given[0] = *(int *)given[1];
        else if (run_kernel(each.function->image.c_str(), each.function->name.c_str(), each.grid, each.threads, given)) return true;
    }
    return false;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
    OUTSIDE_CAPTURE();
    return fails((CUgraph)graph) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
}
