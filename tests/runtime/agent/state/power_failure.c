/* Preloaded, this records what each fsync makes durable, and kills the process at one of them.
 *
 * In $SYNCED_DIRECTORY, INODE is a file's synced content, and INODE.linked says that a synced
 * directory has an entry for it. Hard links keep those inode numbers from being reused.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static char *format_path(char *path, ino_t inode, const char *suffix) {
  snprintf(path, PATH_MAX, "%s/%lu%s", getenv("SYNCED_DIRECTORY"), (unsigned long)inode, suffix);
  return path;
}

static void record_content(const char *source_path, const struct stat *status) {
  char path[PATH_MAX], temporary_path[PATH_MAX];
  int source = open(source_path, O_RDONLY);
  int copy = creat(format_path(temporary_path, status->st_ino, ".partial"), 0600);
  linkat(AT_FDCWD, source_path, AT_FDCWD, format_path(path, status->st_ino, ".pinned"),
         AT_SYMLINK_FOLLOW);
  if (sendfile(copy, source, NULL, status->st_size) < 0) abort();
  rename(temporary_path, format_path(path, status->st_ino, ""));
  close(source);
  close(copy);
}

static void record_entries(const char *directory_path) {
  char path[PATH_MAX];
  DIR *directory = opendir(directory_path);
  for (struct dirent *entry; (entry = readdir(directory));)
    linkat(dirfd(directory), entry->d_name, AT_FDCWD, format_path(path, entry->d_ino, ".linked"), 0);
  closedir(directory);
}

int fsync(int descriptor) {
  static int call_count;
  char path[PATH_MAX];
  struct stat status;
  if (++call_count == atoi(getenv("FAILING_SYNC"))) kill(getpid(), SIGKILL);
  snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  fstat(descriptor, &status);
  if (S_ISDIR(status.st_mode)) {
    record_entries(path);
  } else {
    record_content(path, &status);
  }
  return 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
