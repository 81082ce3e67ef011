//! Shares work among threads.

use std::sync::Mutex;
use std::thread;

/// Runs the work once on each of so many waiting threads, the caller among them.
pub type Team = fn(usize, &(dyn Fn() + Sync));

/// The threads that a call may use.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    /// At most this many, the caller included.
    pub count: usize,
    /// Without one, threads are started for the call, and end with it.
    pub team: Option<Team>,
}

impl Threads {
    /// How many are worth using on so many elements. Starting one takes far longer than waking one.
    pub fn for_elements(self, elements: usize) -> usize {
        let each = if self.team.is_some() { 1 << 16 } else { 1 << 20 };
        self.count.min(elements / each).max(1)
    }

    /// Does the jobs side by side. If the system refuses a thread, the others do its share.
    pub fn run<Job: Send>(self, jobs: Vec<Job>, work: impl Fn(Job) + Sync) {
        let helpers = jobs.len().saturating_sub(1);
        let jobs = Mutex::new(jobs.into_iter());
        let drain = || std::iter::from_fn(|| jobs.lock().ok()?.next()).for_each(&work);
        match self.team {
            // Always all of it: OpenMP ends the threads that a smaller team leaves out.
            Some(team) if helpers > 0 => team(self.count, &drain),
            _ => thread::scope(|scope| {
                for _ in 0..helpers {
                    drop(thread::Builder::new().spawn_scoped(scope, drain));
                }
                drain();
            }),
        }
    }
}
