//! The shared-memory back end keeps the `Transport` contract.

use std::time::Duration;

use allfold_backend_shm::ShmEndpoint;
use allfold_transport_core::conformance::Fixture;
use allfold_transport_core::{JobKey, Peer, Transport, conformance_tests};

struct OneHost;

impl Fixture for OneHost {
    fn connect(&mut self, ranks: usize) -> Vec<Box<dyn Transport>> {
        let endpoints: Vec<_> = (0..ranks).map(|_| ShmEndpoint::bind().unwrap()).collect();
        let local: Vec<_> = (0..).map(Peer).zip(endpoints.iter().map(|e| e.address())).collect();
        let key = JobKey::random();
        std::thread::scope(|scope| {
            let local = &local;
            let threads: Vec<_> = (endpoints.into_iter().zip(local))
                .map(|(endpoint, &(me, _))| {
                    scope.spawn(move || endpoint.connect(me, local, key, Duration::from_secs(60)))
                })
                .collect();
            let boxed = |transport| Box::new(transport) as Box<dyn Transport>;
            threads.into_iter().map(|thread| boxed(thread.join().unwrap().unwrap())).collect()
        })
    }
}

conformance_tests!(OneHost);
