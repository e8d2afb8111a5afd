use super::Recipe;
use crate::schedule::Schedule;

pub const RECIPE: Recipe =
    Recipe { name: "pipeline", work: |_| None, schedule: |_| Schedule::new(1) };
