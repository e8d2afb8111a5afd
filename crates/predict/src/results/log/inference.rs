//! Which operation a run timed, where its log does not say.

use allfold_collectives::Collective;

use super::row::Row;
use crate::results::source::Operation;

/// How nccl-tests shows an operation.
struct Look {
    operation: Operation,
    has_operator: bool,
    has_root: bool,
    has_blocks: bool,
    is_checked_in_place: bool,
    bus_factor: f64,
}

fn looks(ranks: usize) -> Vec<Look> {
    let others = (ranks - 1) as f64 / ranks as f64;
    let look = |&collective: &Collective| {
        let has_blocks = collective.has_block_per_rank() != (false, false);
        Look {
            operation: Operation::Collective(collective),
            has_operator: collective.reduces(),
            has_root: collective.is_rooted(),
            has_blocks,
            is_checked_in_place: collective != Collective::AllToAll,
            bus_factor: match collective {
                Collective::AllReduce => 2.0 * others,
                _ if has_blocks => others,
                _ => 1.0,
            },
        }
    };
    let send_and_receive = Look {
        operation: Operation::Other("sendrecv"),
        has_operator: true,
        has_root: false,
        has_blocks: false,
        is_checked_in_place: false,
        bus_factor: 1.0,
    };
    let timed = Collective::ALL.iter().filter(|&&it| it != Collective::Barrier);
    timed.map(look).chain([send_and_receive]).collect()
}

impl Look {
    fn could_print(&self, row: &Row) -> bool {
        // Early releases give equal bandwidths for the operations that have blocks.
        let is_early = self.has_blocks && row.counts_one_block && row.bus_factor.contains(&1.0);
        (is_early || row.bus_factor.contains(&self.bus_factor))
            && row.reduces.is_none_or(|reduces| reduces == self.has_operator)
            && row.is_rooted.is_none_or(|is_rooted| is_rooted == self.has_root)
    }
}

/// The error is the cause, with the flag that settles it.
pub fn infer(
    rows: &[Row],
    ranks: usize,
    mentioned: &[Operation],
    hint: Option<Collective>,
) -> Result<Operation, String> {
    let hint = hint.map(Operation::Collective);
    let mut looks = looks(ranks);
    looks.retain(|look| rows.iter().all(|row| look.could_print(row)));
    let every = |test: &dyn Fn(&Row) -> bool| rows.iter().filter(|row| row.bytes > 0).all(test);
    // Each of these only chooses among those that are left.
    let clues: [&dyn Fn(&Look) -> bool; 6] = [
        &|look| every(&|row| row.counts_one_block == look.has_blocks),
        &|look| every(&|row| row.is_rooted.is_some() || !look.has_root),
        &|look| mentioned.contains(&look.operation),
        &|look| {
            every(&|row| row.is_checked_in_place.is_none_or(|it| it == look.is_checked_in_place))
        },
        &|look| every(&|row| row.reduces.is_some() || !look.has_operator),
        &|look| hint == Some(look.operation),
    ];
    for clue in clues {
        if looks.iter().any(clue) {
            looks.retain(clue);
        }
    }
    match &looks[..] {
        [only] => Ok(only.operation),
        [] => hint.ok_or_else(|| {
            format!(
                "the log names no operation, and its columns and bandwidths fit none on {ranks} \
                 ranks; if that is the number of ranks, give --op"
            )
        }),
        several => {
            let names = Vec::from_iter(several.iter().map(|look| look.operation.name()));
            Err(format!("the log could be of {}; say which with --op", names.join(" or ")))
        }
    }
}
