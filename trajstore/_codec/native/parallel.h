/* Running tasks on several threads, without the GIL. The threads last for one call, so a fork or
   the interpreter's exit never meets one. */

#include <fenv.h>

enum {
    THREAD_BYTES = 256 << 10, /* less work than this is not worth starting a thread */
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
    PyThread_type_lock busy;
    struct Worker *next;
    Scratch scratch;
} Worker;

/* Guarded by the GIL. They are kept because fresh memory costs more than a small frame does. */
static Worker *idle_workers;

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

static void help(void *worker) {
    take_turns(worker);
    PyThread_release_lock(((Worker *)worker)->busy);
}

static Worker *hire(Team *team, Worker *others) {
    Worker *worker = idle_workers;
    if (worker) {
        idle_workers = worker->next;
    } else if (!(worker = malloc(sizeof *worker)) || !(worker->busy = PyThread_allocate_lock())) {
        free(worker);
        return NULL;
    }
    worker->team = team, worker->next = others;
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
    Worker *own = team.turn ? hire(&team, NULL) : NULL, *all = own;
    for (Worker *more; own && wanted > 1 && (more = hire(&team, all)); wanted--) {
        all = more;
        PyThread_acquire_lock(more->busy, WAIT_LOCK);
        if (PyThread_start_new_thread(help, more) == (unsigned long)-1)
            PyThread_release_lock(more->busy);
    }
    if (own) {
        PyThreadState *state = PyEval_SaveThread();
        take_turns(own);
        for (Worker *one = all; one != own; one = one->next) {
            PyThread_acquire_lock(one->busy, WAIT_LOCK);
            PyThread_release_lock(one->busy);
        }
        PyEval_RestoreThread(state);
        own->next = idle_workers, idle_workers = all;
    } else {
        PyErr_NoMemory();
    }
    if (team.turn)
        PyThread_free_lock(team.turn);
    return own != NULL;
}
