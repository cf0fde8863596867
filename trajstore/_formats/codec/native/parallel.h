/* Running tasks on several threads, without the GIL. They sleep between calls, since a new thread
   can take longer to get a core than a small frame takes to code. They never touch Python. */

#include <fenv.h>
#ifdef _WIN32
#define getpid() 1 /* nothing forks there */
#else
#include <unistd.h>
#endif

enum {
    THREAD_BYTES = 256 << 10, /* less work than this is not worth waking a thread */
    TURN_BYTES = 64 << 10,    /* nor less than this taking the lock */
    MOST_THREADS = 1024,
};

/* One chunk, or one whole tensor. */
typedef struct {
    void *owner;
    size_t number, cost;
    void *result;
} Task;

typedef struct {
    void (*run)(const Task *task, Scratch *scratch);
    const Task *next, *end;
    PyThread_type_lock turn;
} Team;

typedef struct Worker {
    Team *team;
    PyThread_type_lock wake, done; /* signals: each is held until it is given */
    int has_thread;
    struct Worker *next;
    Scratch scratch;
} Worker;

/* Guarded by the GIL. They are kept because fresh memory costs more than a small frame does. */
static Worker *idle_workers;
static long their_process;

static void take_turns(Worker *worker) {
    Team *team = worker->team;
    fenv_t callers;
    /* TensorFlow's threads flush denormals to zero, and their children inherit that. */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    for (;;) {
        PyThread_acquire_lock(team->turn, WAIT_LOCK);
        const Task *task = team->next;
        for (size_t cost = 0; cost < TURN_BYTES && team->next < team->end;)
            cost += team->next++->cost;
        const Task *end = team->next;
        PyThread_release_lock(team->turn);
        if (task == end)
            break;
        for (; task < end; task++)
            team->run(task, &worker->scratch);
    }
    fesetenv(&callers);
}

static void help(void *argument) {
    for (Worker *worker = argument;; PyThread_release_lock(worker->done)) {
        PyThread_acquire_lock(worker->wake, WAIT_LOCK);
        take_turns(worker);
    }
}

static PyThread_type_lock new_signal(void) {
    PyThread_type_lock lock = PyThread_allocate_lock();
    if (lock)
        PyThread_acquire_lock(lock, WAIT_LOCK);
    return lock;
}

static Worker *hire(Team *team) {
    if (their_process != (long)getpid()) /* a forked child has none of their threads */
        idle_workers = NULL, their_process = (long)getpid();
    Worker *worker = idle_workers;
    if (worker) {
        idle_workers = worker->next;
    } else if ((worker = malloc(sizeof *worker)) && (worker->wake = new_signal()) &&
               (worker->done = new_signal())) {
        worker->has_thread = 0;
    } else {
        free(worker);
        return NULL;
    }
    worker->team = team, worker->next = NULL;
    return worker;
}

/* Called with the GIL. The caller works too, so a thread that cannot start is only missed. */
static int run_tasks(void (*run)(const Task *, Scratch *), const Task *tasks, size_t count,
                     int threads) {
    size_t cost = 0;
    for (size_t i = 0; i < count; i++)
        cost += tasks[i].cost;
    size_t wanted = MIN(MIN(cost / THREAD_BYTES, count), (size_t)CLAMP(threads, 1, MOST_THREADS));
    Team team = {run, tasks, tasks + count, PyThread_allocate_lock()};
    Worker *own = team.turn ? hire(&team) : NULL, *last = own;
    for (; own && wanted > 1 && (last->next = hire(&team)); wanted--) {
        last = last->next;
        if (!last->has_thread)
            last->has_thread = PyThread_start_new_thread(help, last) != (unsigned long)-1;
        PyThread_release_lock(last->wake);
    }
    if (own) {
        PyThreadState *state = PyEval_SaveThread();
        take_turns(own);
        /* One that has not woken yet is not waited for: its signal is taken back. */
        for (Worker *one = own->next; one; one = one->next)
            if (!PyThread_acquire_lock(one->wake, NOWAIT_LOCK))
                PyThread_acquire_lock(one->done, WAIT_LOCK);
        PyEval_RestoreThread(state);
        last->next = idle_workers, idle_workers = own;
    } else {
        PyErr_NoMemory();
    }
    if (team.turn)
        PyThread_free_lock(team.turn);
    return own != NULL;
}
