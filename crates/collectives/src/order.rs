//! Which commands must wait for which, where a rank's commands complete late and in any order.
//!
//! A schedule means its actions one after another. So a command must follow the last earlier one
//! that writes what it touches, or touches what it writes.

use std::collections::VecDeque;
use std::ops::Range;

/// An operand of a command.
#[derive(Clone)]
pub(crate) struct Access {
    pub bytes: Range<u64>,
    pub writes: bool,
}

/// The commands that are not known to be complete. They are numbered from 0.
#[derive(Default)]
pub(crate) struct Order {
    accesses: VecDeque<(u64, Access)>,
    issued: u64,
}

impl Order {
    /// How many commands there have been.
    pub fn issued(&self) -> u64 {
        self.issued
    }

    /// How many, from the first on, must be complete before a command with these operands starts.
    pub fn after(&self, operands: &[Access]) -> u64 {
        let conflicts = |(_, earlier): &&(u64, Access)| {
            operands.iter().any(|it| {
                it.bytes.start < earlier.bytes.end
                    && earlier.bytes.start < it.bytes.end
                    && (it.writes || earlier.writes)
            })
        };
        self.accesses.iter().rfind(conflicts).map_or(0, |(number, _)| number + 1)
    }

    pub fn issue(&mut self, operands: &[Access]) {
        self.accesses.extend(operands.iter().map(|it| (self.issued, it.clone())));
        self.issued += 1;
    }

    /// Forgets the first `completed` commands.
    pub fn retire(&mut self, completed: u64) {
        while self.accesses.front().is_some_and(|&(number, _)| number < completed) {
            self.accesses.pop_front();
        }
    }
}
