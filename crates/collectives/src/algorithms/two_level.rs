use super::Recipe;
use crate::schedule::Schedule;

pub const RECIPE: Recipe =
    Recipe { name: "two-level", work: |_| None, schedule: |_| Schedule::new(1) };
