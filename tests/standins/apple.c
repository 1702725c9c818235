// Apple's signatures and struct layouts, for the ctypes calls. One library stands in for libSystem,
// CoreFoundation and libIOReport. Files under $MACBENCH_SYSROOT/state say what it reports.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static FILE *state(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/state/%s", getenv("MACBENCH_SYSROOT"), name);
    return fopen(path, "r");
}

uint32_t notify_register_check(const char *name, int *token) {
    *token = strcmp(name, "com.apple.system.thermalpressurelevel") ? 1 : 42;
    return 0;
}

uint32_t notify_get_state(int token, uint64_t *value) {
    FILE *file = state("thermal");
    *value = token == 42 && file ? fgetc(file) - '0' : 0;
    if (file) fclose(file);
    return 0;
}

struct rusage_info_v4 {
    uint8_t ri_uuid[16];
    uint64_t ri_user_time, ri_system_time, ri_pkg_idle_wkups, ri_interrupt_wkups, ri_pageins, ri_wired_size,
        ri_resident_size, ri_phys_footprint, rest[27];
};
_Static_assert(sizeof(struct rusage_info_v4) == 296, "flavor 4 fills 296 bytes");

int proc_pid_rusage(int pid, int flavor, struct rusage_info_v4 *info) {
    if (flavor != 4 || pid <= 0) return -1;
    memset(info, 0xAB, sizeof *info);
    info->ri_pageins = 7;
    info->ri_phys_footprint = 5000000000;
    return 0;
}

// A sample doubles as its own array of channels, and a CFString is a C string.
typedef struct { char name[64], unit[8]; int64_t value; } Channel;
typedef struct { char group[64]; long count; Channel channels[64]; } Sample;

void *CFStringCreateWithCString(void *allocator, const char *text, uint32_t encoding) {
    return encoding == 0x08000100 ? strdup(text) : NULL;
}
bool CFStringGetCString(const char *text, char *buffer, long size, uint32_t encoding) {
    return snprintf(buffer, size, "%s", text) < size;
}
void *CFDictionaryGetValue(Sample *sample, const char *key) { return strcmp(key, "IOReportChannels") ? NULL : sample; }
void *CFDictionaryCreateMutableCopy(void *allocator, long capacity, Sample *sample) {
    return memcpy(malloc(sizeof *sample), sample, sizeof *sample);
}
long CFArrayGetCount(Sample *sample) { return sample->count; }
void *CFArrayGetValueAtIndex(Sample *sample, long index) { return &sample->channels[index]; }
void CFRelease(void *object) { free(object); }

void *IOReportCopyChannelsInGroup(const char *group, const char *subgroup, uint64_t a, uint64_t b, uint64_t c) {
    FILE *file = state(group);
    if (!file) return NULL;
    fclose(file);
    Sample *sample = calloc(1, sizeof *sample);
    strcpy(sample->group, group);
    return sample;
}
void *IOReportCreateSubscription(void *a, Sample *channels, Sample **subscribed, uint64_t b, void *c) {
    return *subscribed = channels;
}
// Each line of a group's file is "name,unit,units per second".
void *IOReportCreateSamples(void *subscription, Sample *subscribed, void *unused) {
    Sample *sample = calloc(1, sizeof *sample);
    FILE *file = state(subscribed->group);
    struct timespec now;
    double rate;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (Channel *c = sample->channels; fscanf(file, " %63[^,],%7[^,],%lf", c->name, c->unit, &rate) == 3; c++) {
        if (!strcmp(c->name, "crash")) abort();
        c->value = rate < 0 ? INT64_MIN : rate * (now.tv_sec + now.tv_nsec / 1e9);
        sample->count++;
    }
    fclose(file);
    return sample;
}
void *IOReportChannelGetChannelName(Channel *channel) { return channel->name; }
void *IOReportChannelGetUnitLabel(Channel *channel) { return channel->unit; }
int64_t IOReportSimpleGetIntegerValue(Channel *channel, int32_t index) { return channel->value; }
