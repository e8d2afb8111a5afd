//! Sequences of calls and faults on the simulator, judged by the oracle of `allfold sim`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let run = allfold_scenarios::Scenario::from_bytes(bytes).run();
    assert_eq!(run.violation(), None, "{run}");
});
