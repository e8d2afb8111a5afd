//! A call's share of a launch. Calls that must advance together on one stream share one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allfold_gpu_core::{Command, Launch, Shape};

struct Shared {
    launch: Box<dyn Launch>,
    is_fed: bool,
    turns_left: u32,
    posted: u64,
}

pub(crate) struct Turns {
    shared: Arc<Mutex<Shared>>,
    has_arrived: bool,
    /// The numbers of this call's commands that were not complete at the last look.
    running: VecDeque<u64>,
    completed: u64,
}

impl Turns {
    /// Gives a share of `launch` each time it is called.
    pub fn share(launch: Box<dyn Launch>, shape: &Shape) -> impl Fn() -> Self + use<> {
        let shared = Shared { launch, is_fed: shape.is_fed, turns_left: shape.turns, posted: 0 };
        let shared = Arc::new(Mutex::new(shared));
        move || Self {
            shared: shared.clone(),
            has_arrived: false,
            running: VecDeque::new(),
            completed: 0,
        }
    }

    fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
        shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_arrived(&mut self) -> bool {
        self.has_arrived = self.has_arrived || Self::lock(&self.shared).launch.has_arrived();
        self.has_arrived
    }

    /// Returns whether there was room. `pauses` says that no command follows for now.
    ///
    /// # Safety
    ///
    /// As for [`Launch::post`].
    pub unsafe fn post(&mut self, command: &Command, pauses: bool) -> bool {
        let mut shared = Self::lock(&self.shared);
        // The last turn of a fed launch must serve all that is still to come.
        let ends_turn = pauses && (!shared.is_fed || shared.turns_left > 1);
        // SAFETY: the caller's promise is the launch's.
        let has_room = unsafe { shared.launch.post(command, ends_turn) };
        if has_room {
            shared.turns_left -= u32::from(ends_turn);
            self.running.push_back(shared.posted);
            shared.posted += 1;
        }
        has_room
    }

    /// How many of this call's commands are complete.
    pub fn completed(&mut self) -> u64 {
        if !self.running.is_empty() {
            let in_all = Self::lock(&self.shared).launch.completed();
            while self.running.front().is_some_and(|&number| number < in_all) {
                self.running.pop_front();
                self.completed += 1;
            }
        }
        self.completed
    }

    /// Whether all of them are.
    pub fn is_idle(&mut self) -> bool {
        self.completed();
        self.running.is_empty()
    }
}
