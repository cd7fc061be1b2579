/* Finding out whether an array lies in memory that `Communicator.empty` shared.
 *
 * The list is the whole process's. Every rank maps all of such a memory, under one id, so any group of
 * those ranks can reach each other's arrays in it. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "shm_group.h"

typedef struct {
    uintptr_t start, end;
    uint64_t id;
} Mapping;

_Atomic size_t shared_memory_count;
static void *mappings; /* a search tree */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
__attribute__((constructor)) static void keep_unlocked_in_children(void) { pthread_atfork(lock, unlock, unlock); }

/* Mappings that overlap compare as equal. */
static int compare(const void *left, const void *right) {
    const Mapping *a = left, *b = right;
    return (a->start >= b->end) - (a->end <= b->start);
}

static Mapping *mapping_at(const char *address) {
    Mapping **found = tfind(&(Mapping){(uintptr_t)address, (uintptr_t)address + 1}, &mappings, compare);
    return found ? *found : NULL;
}

/* With no memory for the entry, arrays in this mapping are taken for ordinary ones, which is only slower. */
int add_shared_memory(uint64_t id, const char *start, size_t bytes) {
    Mapping *mapping = malloc(sizeof *mapping);
    if (!mapping) return 0;
    *mapping = (Mapping){(uintptr_t)start, (uintptr_t)start + bytes, id};
    lock();
    if (tsearch(mapping, &mappings, compare)) shared_memory_count++;
    else free(mapping);
    unlock();
    return 0;
}

int remove_shared_memory(const char *start) {
    lock();
    Mapping *mapping = mapping_at(start);
    if (mapping) tdelete(mapping, &mappings, compare), shared_memory_count--;
    unlock();
    free(mapping);
    return 0;
}

Location locate(const char *array) {
    lock();
    const Mapping *mapping = mapping_at(array);
    Location location = mapping ? (Location){mapping->id, (uintptr_t)array - mapping->start} : (Location){0};
    unlock();
    return location;
}
