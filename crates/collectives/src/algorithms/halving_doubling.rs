use super::Recipe;
use crate::schedule::Schedule;

pub const RECIPE: Recipe =
    Recipe { name: "halving-doubling", work: |_| None, schedule: |_| Schedule::new(1) };
