/* Gives the recorder a moment to close its trace when SIGTERM is about to kill the process.
 *
 * A Python handler cannot do this. It would show in signal.getsignal(), and it never runs while
 * the main thread is inside a C call, so a hung job could no longer be terminated. This one stands
 * in for the default action only, and a thread that needs no GIL sees that the process dies.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#define TICK_MS 10
#define MS_TO_GET_THE_GIL 300
#define MS_TO_CLOSE 2000

static pid_t owner;
static int wakeup[2]; /* a pipe that is never read, so it has_arrived for every listener */
static volatile sig_atomic_t received, acknowledged;

static int handler_is(void (*handler)(int)) {
    struct sigaction current;
    return !sigaction(SIGTERM, NULL, &current) && current.sa_handler == handler;
}

static void die(void) {
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
}

/* The script would be dead by now, so it runs no further. */
static int stop_main_thread(void *unused) {
    PyEval_SaveThread();
    for (;;) pause();
    return 0;
}

static void on_sigterm(int number) {
    int saved = errno;
    if (!handler_is(on_sigterm)) return; /* a later handler chained to this one, and decides */
    if (getpid() != owner) {
        die(); /* a forked child */
    } else if (!received) {
        received = 1;
        if (write(wakeup[1], "", 1) != 1) die();
        /* This takes a lock. Should it deadlock, the deadline still ends the process. */
        Py_AddPendingCall(stop_main_thread, NULL);
    }
    errno = saved;
}

static int has_arrived(int milliseconds) {
    struct pollfd readable = {wakeup[0], POLLIN, 0};
    if (poll(&readable, 1, milliseconds) > 0 && !received) poll(NULL, 0, TICK_MS); /* it was closed */
    return received;
}

static void *enforce_deadline(void *unused) {
    while (!has_arrived(-1)) continue;
    for (int ms = 0; ms < (acknowledged ? MS_TO_CLOSE : MS_TO_GET_THE_GIL); ms += TICK_MS)
        poll(NULL, 0, TICK_MS);
    die();
    return NULL;
}

static int start_deadline_thread(void) {
    if (pipe(wakeup)) return 0;
    for (int end = 0; end < 2; end++) fcntl(wakeup[end], F_SETFD, FD_CLOEXEC);
    sigset_t all, before; /* it must never take a signal from the script's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failed = pthread_create(&thread, NULL, enforce_deadline, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failed) {
        close(wakeup[0]);
        close(wakeup[1]);
        return 0;
    }
    pthread_detach(thread);
    received = acknowledged = 0;
    owner = getpid();
    return 1;
}

static PyObject *arm(PyObject *self, PyObject *unused) {
    /* To a container's first process the default action is to ignore it. */
    if (getpid() == 1 || !(handler_is(SIG_DFL) || handler_is(on_sigterm))) Py_RETURN_FALSE;
    if (owner != getpid() && !start_deadline_thread()) Py_RETURN_FALSE;
    struct sigaction action = {.sa_handler = on_sigterm, .sa_flags = SA_RESTART};
    return PyBool_FromLong(!sigaction(SIGTERM, &action, NULL));
}

static PyObject *disarm(PyObject *self, PyObject *unused) {
    if (handler_is(on_sigterm)) signal(SIGTERM, SIG_DFL);
    Py_RETURN_NONE;
}

static PyObject *wait_for_it(PyObject *self, PyObject *seconds) {
    double timeout = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    int arrived;
    Py_BEGIN_ALLOW_THREADS
    arrived = has_arrived((int)(timeout * 1000));
    Py_END_ALLOW_THREADS
    if (arrived) acknowledged = 1;
    return PyBool_FromLong(arrived);
}

static PyObject *die_now(PyObject *self, PyObject *unused) {
    die();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"arm", arm, METH_NOARGS, "Stand in for SIGTERM's default action. False if it has another."},
    {"disarm", disarm, METH_NOARGS, "Put the default action back, unless it was replaced."},
    {"wait", wait_for_it, METH_O, "Whether SIGTERM came within so many seconds. Arm first."},
    {"die", die_now, METH_NOARGS, "Take the default action."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_sigterm", NULL, -1, methods};

PyMODINIT_FUNC PyInit__sigterm(void) { return PyModule_Create(&module); }
