/* A stand-in for libcuda.so.1. It has a device only if STAND_IN_CUDA names a folder, which holds:
 *     dev/nvidia0   what a process with a context has open
 *     PID.device    that process's one allocation, which a checkpoint renames to PID.host
 *     PID.locked    there while the process is locked
 *     full          if it is there, the device has no room for another context
 *     calls         a line "CALL PID" for each checkpoint call
 *     faults        lines "CALL FAULT N": from its N-th use on, the call does `fail`, `hang` or `garble`
 * As with the real driver, a checkpoint call on a stopped process never returns.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
       ILLEGAL_STATE = 401, NOT_SUPPORTED = 801 };

typedef unsigned long long address;
typedef struct { unsigned timeout_ms, reserved[15]; } arguments;
typedef char path[4096];

static int started;

static char *named(path name, int pid, const char *ending) {
    if (pid) snprintf(name, sizeof(path), "%s/%d.%s", getenv("STAND_IN_CUDA"), pid, ending);
    else snprintf(name, sizeof(path), "%s/%s", getenv("STAND_IN_CUDA"), ending);
    return name;
}

static int has(int pid, const char *ending) { return !access(named((path){0}, pid, ending), F_OK); }

static int move(int pid, const char *from, const char *to) {
    return rename(named((path){0}, pid, from), named((path){0}, pid, to)) ? ILLEGAL_STATE : OK;
}

static FILE *opened(int pid, const char *ending, const char *mode) {
    return fopen(named((path){0}, pid, ending), mode);
}

static int has_fault(const char *call, const char *fault) {
    char name[32], kind[32];
    int number, uses = 0, found = 0;
    FILE *calls = opened(0, "calls", "r"), *faults = opened(0, "faults", "r");
    while (fscanf(calls, "%31s %d", name, &number) == 2) uses += !strcmp(name, call);
    while (fscanf(faults, "%31s %31s %d", name, kind, &number) == 3)
        found |= !strcmp(name, call) && !strcmp(kind, fault) && uses >= number;
    fclose(calls), fclose(faults);
    return found;
}

static int is_stopped(int pid) {
    char text[512] = "";
    sprintf(text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "r");
    if (!file) return 0;
    fgets(text, sizeof text, file), fclose(file);
    return strstr(text, ") T ") != NULL;
}

static void *idle(void *unused) { for (;;) pause(); }

static int begin(const char *call, int pid, arguments *given) {
    if (!started) return NOT_INITIALIZED;
    FILE *calls = opened(0, "calls", "a");
    fprintf(calls, "%s %d\n", call, pid), fclose(calls);
    if (is_stopped(pid) || has_fault(call, "hang")) idle(NULL);
    if (!given->timeout_ms != !!strcmp(call, "Lock")) return INVALID_VALUE;
    for (int i = 0; i < 15; i++)
        if (given->reserved[i]) return INVALID_VALUE;
    return has_fault(call, "fail") ? NOT_SUPPORTED : OK;
}

int cuInit(unsigned flags) {
    started = 1;
    return OK;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    *count = getenv("STAND_IN_CUDA") != NULL;
    return started ? OK : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) { return getenv("STAND_IN_CUDA") ? OK : NO_DEVICE; }
int cuCtxSetCurrent(void *context) { return OK; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (has(0, "full")) return OUT_OF_MEMORY;
    pthread_t thread;
    pthread_create(&thread, NULL, idle, NULL);
    pthread_setname_np(thread, "cuda-EvtHandlr");
    open(named((path){0}, 0, "dev/nvidia0"), O_RDONLY | O_CLOEXEC);
    return OK;
}

int cuMemAlloc_v2(address *start, size_t size) { return fclose(opened(getpid(), "device", "w")); }

static FILE *memory(const char *mode) {
    while (has(getpid(), "locked")) usleep(1000);
    return opened(getpid(), "device", mode);
}

int cuMemcpyHtoD_v2(address to, const void *from, size_t size) {
    FILE *file = memory("r+");
    return fwrite(from, 1, size, file), fclose(file);
}

int cuMemcpyDtoH_v2(void *to, address from, size_t size) {
    FILE *file = memory("r");
    return fread(to, 1, size, file), fclose(file);
}

int cuCheckpointProcessLock(int pid, arguments *given) {
    return begin("Lock", pid, given)
        ?: has(pid, "locked") || !has(pid, "device") ? ILLEGAL_STATE
        : fclose(opened(pid, "locked", "w"));
}

int cuCheckpointProcessCheckpoint(int pid, arguments *given) {
    return begin("Checkpoint", pid, given)
        ?: has(pid, "locked") ? move(pid, "device", "host") : ILLEGAL_STATE;
}

int cuCheckpointProcessRestore(int pid, arguments *given) {
    int error = begin("Restore", pid, given);
    if (has_fault("Restore", "garble")) truncate(named((path){0}, pid, "host"), 1);
    return error ?: move(pid, "host", "device");
}

int cuCheckpointProcessUnlock(int pid, arguments *given) {
    return begin("Unlock", pid, given)
        ?: has(pid, "device") ? move(pid, "locked", "unlocked") : ILLEGAL_STATE;
}
