//! Schedules, algorithms and the executor of allfold.
