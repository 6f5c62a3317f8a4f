/* The kernel's floor: the namespaces, mounts and cgroups of a jail around /usr/bin/true, and nothing else.
 *
 * Usage: floor SECONDS CGROUP...
 * Runs for SECONDS (at least once) and prints the number of runs and the seconds that they took.
 * Each run's cgroups are made beneath the given ones.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_CGROUPS 8
#define NAMESPACES (CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS)

static long must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        _exit(1);
    }
    return result;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void become_true(int count, char cgroups[][4096]) {
    for (int i = 0; i < count; i++) {
        int folder = must(open(cgroups[i], O_PATH | O_CLOEXEC), "open a cgroup");
        int entrance = openat(folder, "tasks", O_WRONLY | O_CLOEXEC);
        if (entrance < 0)
            entrance = must(openat(folder, "cgroup.procs", O_WRONLY | O_CLOEXEC), "open cgroup.procs");
        must(write(entrance, "0", 1), "join a cgroup");
    }
    must(mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL), "mount /proc");
    must(mount("tmp", "/tmp", "tmpfs", 0, NULL), "mount /tmp");
    must(mount("/usr", "/usr", NULL, MS_BIND | MS_REC, NULL), "mount /usr");
    must(execle("/usr/bin/true", "true", NULL, (char *[]){NULL}), "execute true");
}

int main(int argc, char **argv) {
    static char cgroups[MAX_CGROUPS][4096];
    int count = argc - 2, runs = 0, status;
    if (count < 1 || count > MAX_CGROUPS)
        return 2;
    for (int i = 0; i < count; i++)
        snprintf(cgroups[i], sizeof cgroups[i], "%s/floor-%d", argv[i + 2], getpid());
    double start = now();
    do {
        for (int i = 0; i < count; i++)
            must(mkdir(cgroups[i], 0755), "make a cgroup");
        pid_t child = must(syscall(SYS_clone, NAMESPACES | SIGCHLD, 0, 0, 0, 0), "clone");
        if (child == 0)
            become_true(count, cgroups);
        must(waitpid(child, &status, 0), "wait");
        for (int i = 0; i < count; i++)
            must(rmdir(cgroups[i]), "remove a cgroup");
        if (status != 0)
            return 1;
        runs++;
    } while (now() - start < atof(argv[1]));
    printf("%d %f\n", runs, now() - start);
}
