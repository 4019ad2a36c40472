/* Be a helper that wakes on its caller's CPU. Print both CPUs, and then the helper's affinity. */
#include <stdio.h>

#include "placement.h"

int main(void) {
    note_cpu(0);
    step_aside(1, 3);
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    printf("%d %d", last_cpus[0] - 1, last_cpus[1] - 1);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) printf(" %d", cpu);
}
