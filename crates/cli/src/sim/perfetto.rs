//! A run in the Trace Event Format, with a process for each rank.

use std::time::Duration;

use allfold::sim::TraceKind;
use allfold_scenarios::Run;
use serde_json::{Value, json};

pub fn trace(run: &Run) -> Value {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let mut events = Vec::from_iter((0..run.scenario().ranks()).map(|rank| {
        json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": format!("rank {rank}")}})
    }));
    // Calls overlap, so they are async events. One that never ended has only its beginning.
    for (id, span) in run.spans().enumerate() {
        let error = span.error.map(ToString::to_string);
        for (phase, time) in [("b", Some(span.began)), ("e", span.ended)] {
            events.extend(time.map(|time| {
                json!({
                    "ph": phase, "cat": "call", "id": id, "name": span.name,
                    "pid": span.rank, "tid": span.rank, "ts": micros(time), "args": {"error": error},
                })
            }));
        }
    }
    for event in &run.trace {
        let (name, rank) = match event.kind {
            TraceKind::Sent => (format!("{} bytes to {}", event.len, event.to), event.from),
            TraceKind::Arrived => (format!("{} bytes from {}", event.len, event.from), event.to),
            TraceKind::Lost => (format!("lost {}", event.from), event.to),
            TraceKind::Ended => ("ended".to_owned(), event.from),
            TraceKind::FaultBegan => ("fault began".to_owned(), event.from),
            TraceKind::FaultHealed => ("fault healed".to_owned(), event.from),
            _ => continue,
        };
        let time = micros(event.time);
        events.push(json!({"ph": "i", "name": name, "pid": rank, "tid": rank, "ts": time}));
    }
    json!({"traceEvents": events, "displayTimeUnit": "ns"})
}
