//! A child process that a failed test does not leave behind.

use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use crate::wait_until;

/// It is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    /// Gives the exit status, unless a signal ended it.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        wait_until(|| self.has_ended());
        self.0.wait().unwrap().code()
    }

    pub fn kill(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
