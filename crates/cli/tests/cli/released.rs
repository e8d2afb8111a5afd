//! Every command, flag and value that has been released is still offered. The lists only ever grow.

use crate::{allfold, stdout_of};

const OPERATIONS: &str = "all-reduce reduce-scatter all-gather all-to-all broadcast reduce gather \
    scatter barrier ping-pong put get";
const CASES: &str = "-b --minbytes -e --maxbytes -f --stepfactor -i --stepbytes -r --root \
    -d --datatype int8 uint8 int16 uint16 int32 uint32 int64 uint64 half float double bfloat16 all \
    f8e4m3 f8e5m2 -o --op sum prod max min avg mulsum and or xor";
const CLUSTER: &str = "--fabric --nodes --ranks-per-node";
const JOB: &str = "--ranks --threads --backend auto shm tcp verbs ucx sim \
    --memory host shared cuda --own-kernels --registered";
const ALGORITHMS: &str = "--algorithm one-shot direct shared-window pipeline ring tree binomial \
    recursive-doubling halving-doubling circulant bruck pairwise two-level dissemination in-network";
const LIBRARIES: &str = "--library allfold nccl ucc";

const BENCH: &str = "-n --iters -w --warmup_iters -c --check --wide --reproducible \
    --issue stream --graph --fresh-input --in-place --plot --json";
const PREDICT: &str = "polaris sophia h100 thor --algorithm --simulate --plot --trace --json";
const CALIBRATE: &str = "-o --output --no-fit --hold-out --hold-out-nodes --json --op --ranks \
    --decimal point comma";
const VERIFY: &str = "--report --quick --huge --filter \
    --only conformance collectives messages one-sided speeds huge";

const RELEASED: &[(&str, &[&str])] = &[
    ("", &["bench run sim predict calibrate verify aggregator info --version"]),
    ("bench", &[OPERATIONS, CASES, CLUSTER, JOB, ALGORITHMS, BENCH]),
    ("run", &["--ranks --keep-going --respawn"]),
    ("sim", &["--seeds --first --jobs --seed --trace --gpu"]),
    ("predict", &[OPERATIONS, CASES, CLUSTER, LIBRARIES, PREDICT]),
    ("calibrate", &[CLUSTER, LIBRARIES, CALIBRATE]),
    ("verify", &[JOB, VERIFY]),
    ("aggregator", &["--listen --parent --groups --streaming-trees --max-memory"]),
];

#[test]
fn the_help_still_offers_all_that_was_released() {
    for (command, lists) in RELEASED {
        let help = stdout_of(&mut allfold(&format!("{command} -h")));
        let offered: Vec<_> = help.split([' ', '\n', ',', '[', ']']).collect();
        let released = lists.iter().flat_map(|list| list.split(' '));
        let gone: Vec<_> = released.filter(|word| !offered.contains(word)).collect();
        assert!(gone.is_empty(), "`allfold {command}` has lost {gone:?}");
    }
}
