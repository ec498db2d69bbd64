/* Preloaded into the rig: logs each call that changes or syncs a file under one folder, and can
 * make such calls fail. Syncs go no further, since disk.py decides what they would have saved. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static char root[PATH_MAX];
static int log_fd = -1, fail_with;
static long first_failure, last_failure;
long shim_calls;

void shim_start(const char *folder, int fd, long first, long last, int error) {
    snprintf(root, sizeof root, "%s/", folder);
    log_fd = fd, shim_calls = 0, first_failure = first, last_failure = last, fail_with = error;
}

void shim_stop(void) { log_fd = -1; }

struct call {
    const char *kind;
    char path[2 * PATH_MAX];
    int watched, fails;
};

/* With no name, the call is about the descriptor itself. */
static int locate(char *path, int fd, const char *name) {
    long length = 0;
    if (log_fd < 0) return 0;
    if (!name || name[0] != '/') {
        char link[32] = "/proc/self/cwd";
        if (fd != AT_FDCWD) sprintf(link, "/proc/self/fd/%d", fd);
        if ((length = readlink(link, path, PATH_MAX)) < 0) return 0;
    }
    sprintf(path + length, "%s%s/", length && name ? "/" : "", name ? name : "");
    return !strncmp(path, root, strlen(root)) && !strstr(path, " (deleted)");
}

static int begin(struct call *call, const char *kind, int fd, const char *name) {
    call->kind = kind;
    call->watched = locate(call->path, fd, name);
    call->fails = call->watched && first_failure <= shim_calls && shim_calls <= last_failure;
    if (call->fails) errno = fail_with;
    return !call->fails;
}

/* A line of kind, success, offset, size and path, and then that many bytes. */
static long end(struct call *call, long result, long offset, const void *data, long size) {
    int error = errno;
    if (call->watched) {
        char line[3 * PATH_MAX];
        if (result < 0) size = 0;
        int length = sprintf(line, "%s %d %ld %ld ./%s\n", call->kind, result >= 0, offset, size,
                             call->path + strlen(root));
        syscall(SYS_write, log_fd, line, length);
        syscall(SYS_write, log_fd, data, size);
        shim_calls++;
    }
    errno = error;
    return result;
}

#define WATCH(kind, fd, name, real, offset, data, size)           \
    struct call call;                                             \
    long result = begin(&call, kind, fd, name) ? (real) : -1;     \
    return end(&call, result, offset, data, size)

static int open_at(int fd, const char *name, int flags, mode_t mode) {
    int creates = flags & O_CREAT && faccessat(fd, name, F_OK, 0);
    if (!creates && !(flags & O_TRUNC)) return syscall(SYS_openat, fd, name, flags, mode);
    WATCH(creates ? "create" : "truncate", fd, name, syscall(SYS_openat, fd, name, flags, mode),
          0, NULL, 0);
}

#define OPEN(function, fd, ...)                                   \
    int function(__VA_ARGS__, int flags, ...) {                   \
        va_list rest;                                             \
        va_start(rest, flags);                                    \
        mode_t mode = va_arg(rest, mode_t);                       \
        va_end(rest);                                             \
        return open_at(fd, name, flags, mode);                    \
    }
OPEN(open, AT_FDCWD, const char *name)
OPEN(open64, AT_FDCWD, const char *name)
OPEN(openat, fd, int fd, const char *name)
OPEN(openat64, fd, int fd, const char *name)

ssize_t write(int fd, const void *data, size_t size) {
    WATCH("write", fd, NULL, REAL(write)(fd, data, size),
          call.watched ? lseek(fd, 0, SEEK_CUR) - result : 0, data, result);
}
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    WATCH("write", fd, NULL, REAL(pwrite64)(fd, data, size, offset), offset, data, result);
}
ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
    return pwrite64(fd, data, size, offset);
}
int ftruncate64(int fd, off64_t size) {
    WATCH("truncate", fd, NULL, REAL(ftruncate64)(fd, size), size, NULL, 0);
}
int ftruncate(int fd, off_t size) { return ftruncate64(fd, size); }
int truncate64(const char *name, off64_t size) {
    WATCH("truncate", AT_FDCWD, name, REAL(truncate64)(name, size), size, NULL, 0);
}
int fsync(int fd) { WATCH("sync", fd, NULL, call.watched ? 0 : REAL(fsync)(fd), 0, NULL, 0); }
int fdatasync(int fd) { return fsync(fd); }
int rename(const char *name, const char *target) {
    WATCH("rename", AT_FDCWD, name, REAL(rename)(name, target), 0, target, strlen(target));
}
int unlinkat(int fd, const char *name, int flags) {
    WATCH("unlink", fd, name, REAL(unlinkat)(fd, name, flags), 0, NULL, 0);
}
int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
int mkdir(const char *name, mode_t mode) {
    WATCH("mkdir", AT_FDCWD, name, REAL(mkdir)(name, mode), 0, NULL, 0);
}
