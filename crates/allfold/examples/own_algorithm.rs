//! Writing an algorithm as a schedule, and checking it. The library cannot run it.
//!
//! The algorithm is an all-reduce along a line of ranks. The sum grows on its way to the last rank,
//! and the result comes back the same way. The first attempt looks right, and can hang.
//!
//! ```text
//! cargo run --example own_algorithm
//! ```

use allfold::Collective;
use allfold::schedule::Buffer::{Input, Output};
use allfold::schedule::{Check, Fault, Operand, Schedule, Step};

fn line(rank: usize, ranks: usize) -> Schedule {
    let before = rank.checked_sub(1).map(Operand::peer);
    let is_last = rank + 1 == ranks;
    let terms = before.into_iter().chain([Input.block(0).into()]);
    let output = Output.block(0).into();

    let mut schedule = Schedule::new(1);
    if is_last {
        schedule.round().step(Step::combine(terms, [output]).finishing(true));
        schedule.round().steps(before.map(|before| Step::combine([output], [before])));
    } else {
        let after = Operand::peer(rank + 1);
        schedule.round().step(Step::combine(terms, [after]));
        schedule.round().step(Step::combine([after], before.into_iter().chain([output])));
    }
    schedule
}

/// The last rank answers each fragment at once. But its neighbour receives nothing until it has sent
/// all its fragments, so long data fills the link in both directions.
fn hasty_line(rank: usize, ranks: usize) -> Schedule {
    if rank == 0 || rank + 1 < ranks {
        return line(rank, ranks);
    }
    let before = Operand::peer(rank - 1);
    let step = Step::combine([before, Input.block(0).into()], [before, Output.block(0).into()]);
    let mut schedule = Schedule::new(1);
    schedule.round().step(step.finishing(true));
    schedule
}

fn check(algorithm: fn(usize, usize) -> Schedule) -> Result<(), Fault> {
    (1..=8).try_for_each(|ranks| {
        Check::new(Collective::AllReduce, ranks).run(|rank| algorithm(rank, ranks))
    })
}

fn main() -> Result<(), Fault> {
    if let Err(fault) = check(hasty_line) {
        println!("the first attempt is wrong: {fault}");
    }
    check(line).inspect(|()| println!("the second is right on 1 to 8 ranks"))
}

#[test]
fn the_line_is_right() -> Result<(), Fault> {
    check(line)
}

#[test]
fn the_hasty_line_can_hang() {
    assert_eq!(check(hasty_line).unwrap_err().kind(), allfold::schedule::FaultKind::Deadlock);
}
