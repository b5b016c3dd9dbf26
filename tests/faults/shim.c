// Loaded with LD_PRELOAD. It puts each call on a file below a watched directory to a hook, which
// decides what becomes of it. shim.py is the other half.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

// A verdict above 0 is an errno to fail with.
enum { kProceed = 0, kPretend = -1, kShorten = -2 };
typedef int (*Hook)(const char* call, const char* path);

static char watched[PATH_MAX];
static _Atomic(Hook) hook;
static _Thread_local int is_in_hook;

void shim_watch(const char* directory, Hook new_hook) {
  hook = NULL;
  snprintf(watched, sizeof watched, "%s", directory);
  hook = new_hook;
}

// The file is `name` in the directory `descriptor`, or with no name, the descriptor itself.
static int ask(const char* call, int descriptor, const char* name) {
  const Hook current = hook;
  if (current == NULL || is_in_hook) return kProceed;
  const int earlier_errno = errno;
  char path[2 * PATH_MAX] = "";
  if (name == NULL || name[0] != '/') {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, PATH_MAX - 1) > 0 && name != NULL) strcat(path, "/");
  }
  if (name != NULL) strncat(path, name, PATH_MAX - 1);
  int verdict = kProceed;
  if (strncmp(path, watched, strlen(watched)) == 0) {
    is_in_hook = 1;
    verdict = current(call, path);
    is_in_hook = 0;
  }
  errno = verdict > 0 ? verdict : earlier_errno;
  return verdict;
}

// Direct I/O can only stop at a block.
static size_t shortened(size_t size) { return size > 8192 ? size / 8192 * 4096 : (size + 1) / 2; }

static int is_direct(int descriptor);

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

#define WRAP(function, call, descriptor, name, parameters, arguments) \
  int function parameters {                                           \
    const int verdict = ask(call, descriptor, name);                  \
    if (verdict > 0) return -1;                                       \
    return verdict == kPretend ? 0 : REAL(function) arguments;        \
  }

#define WRAP_TRANSFER(function, call, parameters, arguments)                  \
  ssize_t function parameters {                                               \
    const int verdict = ask(is_direct(fd) ? "direct " call : call, fd, NULL); \
    if (verdict > 0) return -1;                                               \
    if (verdict == kShorten) size = shortened(size);                          \
    return verdict == kPretend ? 0 : REAL(function) arguments;                \
  }

#define WRAP_OPEN(function, at, parameters, arguments)                                            \
  int function parameters {                                                                       \
    va_list rest;                                                                                 \
    va_start(rest, flags);                                                                        \
    const int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
    va_end(rest);                                                                                 \
    const char* call = flags & O_DIRECT ? "O_DIRECT" : flags & O_CREAT ? "create" : "open";       \
    return ask(call, at, name) > 0 ? -1 : REAL(function) arguments;                               \
  }

#define WRAP_FCNTL(function)                                                                \
  int function(int fd, int command, ...) {                                                  \
    va_list rest;                                                                           \
    va_start(rest, command);                                                                \
    const long value = va_arg(rest, long);                                                  \
    va_end(rest);                                                                           \
    if (command == F_SETFL && value & O_DIRECT && ask("O_DIRECT", fd, NULL) > 0) return -1; \
    return REAL(function)(fd, command, value);                                              \
  }

typedef const char* Name;

WRAP_OPEN(open, AT_FDCWD, (Name name, int flags, ...), (name, flags, mode))
WRAP_OPEN(open64, AT_FDCWD, (Name name, int flags, ...), (name, flags, mode))
WRAP_OPEN(openat, at, (int at, Name name, int flags, ...), (at, name, flags, mode))
WRAP_OPEN(openat64, at, (int at, Name name, int flags, ...), (at, name, flags, mode))
WRAP_FCNTL(fcntl)
WRAP_FCNTL(fcntl64)

WRAP_TRANSFER(read, "read", (int fd, void* to, size_t size), (fd, to, size))
WRAP_TRANSFER(pread, "read", (int fd, void* to, size_t size, off_t at), (fd, to, size, at))
WRAP_TRANSFER(pread64, "read", (int fd, void* to, size_t size, off64_t at), (fd, to, size, at))
WRAP_TRANSFER(write, "write", (int fd, const void* from, size_t size), (fd, from, size))
WRAP_TRANSFER(pwrite, "write", (int fd, const void* from, size_t size, off_t at),
              (fd, from, size, at))
WRAP_TRANSFER(pwrite64, "write", (int fd, const void* from, size_t size, off64_t at),
              (fd, from, size, at))

WRAP(fsync, "fsync", fd, NULL, (int fd), (fd))
WRAP(fallocate, "fallocate", fd, NULL, (int fd, int how, off_t at, off_t size), (fd, how, at, size))
WRAP(ftruncate, "ftruncate", fd, NULL, (int fd, off_t size), (fd, size))
WRAP(flock, "flock", fd, NULL, (int fd, int how), (fd, how))
WRAP(link, "link", AT_FDCWD, to, (Name from, Name to), (from, to))
WRAP(rename, "rename", AT_FDCWD, to, (Name from, Name to), (from, to))
WRAP(unlink, "unlink", AT_FDCWD, name, (Name name), (name))
WRAP(unlinkat, "unlink", at, name, (int at, Name name, int flags), (at, name, flags))
WRAP(mkdir, "mkdir", AT_FDCWD, name, (Name name, mode_t mode), (name, mode))
WRAP(rmdir, "rmdir", AT_FDCWD, name, (Name name), (name))
#if __GLIBC_PREREQ(2, 33)  // before, these were not functions of the library
WRAP(stat, "stat", AT_FDCWD, name, (Name name, struct stat* status), (name, status))
WRAP(fstat, "stat", fd, NULL, (int fd, struct stat* status), (fd, status))
#endif

static int is_direct(int descriptor) {
  return hook != NULL && (REAL(fcntl)(descriptor, F_GETFL) & O_DIRECT) != 0;
}

ssize_t preadv(int fd, const struct iovec* parts, int count, off_t at) {
  const int verdict = ask(is_direct(fd) ? "direct read" : "read", fd, NULL);
  if (verdict > 0) return -1;
  return REAL(preadv)(fd, parts, verdict == kShorten ? 1 : count, at);
}

DIR* opendir(Name name) { return ask("open", AT_FDCWD, name) > 0 ? NULL : REAL(opendir)(name); }

// As in Linux, the descriptor is gone even if this fails.
int close(int fd) {
  const int verdict = ask("close", fd, NULL);
  const int result = REAL(close)(fd);
  if (verdict <= 0) return result;
  errno = verdict;
  return -1;
}
