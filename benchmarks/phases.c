// Preloaded by many_threads.py, in front of libgomp. A phase is what a team does between two
// barriers. This adds up each phase's CPU time: that of all its threads, and that of the slowest.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

double work_seconds, critical_seconds;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// The longest time so far in the latest phase. Only one team runs at a time.
static double longest;
static long latest_phase;

static __thread long own_phase = -1;  // outside a team
static __thread double started;

struct team {
  void (*body)(void*);
  void* argument;
  long first_phase;
};

static void* in_libgomp(const char* name) {
  void* found = dlsym(dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  if (!found) abort();
  return found;
}

static double own_seconds(void) {
  struct timespec clock;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &clock);
  return (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
}

// No thread ends a phase before all have ended the one before.
static void end_phase(void) {
  const double spent = own_seconds() - started;
  pthread_mutex_lock(&lock);
  if (own_phase > latest_phase) {
    latest_phase = own_phase;
    longest = 0;
  }
  work_seconds += spent;
  if (spent > longest) {
    critical_seconds += spent - longest;
    longest = spent;
  }
  pthread_mutex_unlock(&lock);
}

static void member(void* argument) {
  const struct team* team = argument;
  own_phase = team->first_phase;
  started = own_seconds();
  team->body(team->argument);
  end_phase();
  own_phase = -1;
}

void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags) {
  static __typeof__(GOMP_parallel)* start;
  if (!start) start = in_libgomp("GOMP_parallel");
  struct team team = {body, argument, latest_phase + 1};
  own_phase < 0 ? start(member, &team, threads, flags) : start(body, argument, threads, flags);
}

void GOMP_barrier(void) {
  static __typeof__(GOMP_barrier)* wait;
  if (!wait) wait = in_libgomp("GOMP_barrier");
  if (own_phase >= 0) end_phase();
  wait();
  own_phase += own_phase >= 0;
  started = own_seconds();
}
