/* Shows a folder, read-only, as if it were on a file server: every request is answered late.
 *
 *   delayed_mount FOLDER MOUNT_POINT COUNTS_FILE DELAY_MICROSECONDS SECONDS_THAT_A_STAT_IS_CACHED
 *
 * COUNTS_FILE holds five 64-bit numbers. The first four count bytes, reads, stats and opens. While
 * the fifth is not 0, reads fail. */
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static struct {
    atomic_long bytes, reads, stats, opens, failing;
} *shared;
static int delay, stat_seconds;

/* The process works in FOLDER, so a path in the mount is a relative one. */
static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    /* Like an NFS client, the kernel keeps what it has read, and looks for no change as it reads. */
    config->kernel_cache = config->use_ino = 1;
    connection->want &= ~FUSE_CAP_AUTO_INVAL_DATA;
    config->attr_timeout = stat_seconds;
    config->entry_timeout = 3600;
    connection->max_background = connection->congestion_threshold = 128;
    return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
    shared->stats++;
    usleep(delay);
    return stat(inside(path), status) == 0 ? 0 : -errno;
}

static int on_open(const char *path, struct fuse_file_info *file) {
    shared->opens++;
    usleep(delay);
    int opened = open(inside(path), O_RDONLY);
    if (opened < 0) return -errno;
    file->fh = opened;
    return 0;
}

static int on_read(const char *path, char *out, size_t size, off_t offset, struct fuse_file_info *file) {
    shared->reads++;
    shared->bytes += size;
    usleep(delay + size / 1000); /* And a gigabyte a second. */
    if (shared->failing) return -EIO;
    ssize_t done = pread(file->fh, out, size, offset);
    return done < 0 ? -errno : done;
}

static int on_release(const char *path, struct fuse_file_info *file) {
    close(file->fh);
    return 0;
}

static int on_readdir(const char *path, void *out, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    DIR *folder = opendir(inside(path));
    if (folder == NULL) return -errno;
    struct dirent *entry;
    while ((entry = readdir(folder)) != NULL) fill(out, entry->d_name, NULL, 0, 0);
    closedir(folder);
    return 0;
}

int main(int count, char **arguments) {
    if (count != 6 || chdir(arguments[1]) != 0) return 2;
    int counts = open(arguments[3], O_RDWR);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, counts, 0);
    delay = atoi(arguments[4]);
    stat_seconds = atoi(arguments[5]);
    struct fuse_operations handlers = {
        .init = on_init,
        .getattr = on_getattr,
        .open = on_open,
        .read = on_read,
        .release = on_release,
        .readdir = on_readdir,
    };
    /* Not fuse_main, which would leave FOLDER as it started. */
    char *options[] = {arguments[0], "-o", "ro,auto_unmount"};
    struct fuse_args parsed = FUSE_ARGS_INIT(3, options);
    struct fuse *mount = fuse_new(&parsed, &handlers, sizeof handlers, NULL);
    if (mount == NULL || fuse_mount(mount, arguments[2]) != 0) return 1;
    fuse_set_signal_handlers(fuse_get_session(mount));
    struct fuse_loop_config *threads = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(threads, 128);
    fuse_loop_mt(mount, threads);
    fuse_unmount(mount);
    return 0;
}
