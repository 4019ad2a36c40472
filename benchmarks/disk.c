// Preloaded into Redis, this notes how much of each file has been synced, and can make syncs slow.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int noted(long call, int file) {
  const char *notes = getenv("DISK_NOTES");
  struct stat before, delay;  // What is written during a sync need not be part of it.
  int is_file = fstat(file, &before) == 0 && S_ISREG(before.st_mode);
  int failed = syscall(call, file);
  // The length of that file is the delay, so that it can change while Redis runs.
  if (stat(getenv("DISK_DELAY"), &delay) == 0 && delay.st_size) usleep(delay.st_size);
  if (!failed && is_file) {
    int out = open(notes, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0)
      dprintf(out, "%s %lld\n", path, (long long)before.st_size);
    close(out);
  }
  return failed;
}

int fsync(int file) { return noted(SYS_fsync, file); }
int fdatasync(int file) { return noted(SYS_fdatasync, file); }
