//! Adds an aggregator to a transport, as the peer after the job's last rank.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use allfold_backend_tcp::{OUTAGE_LIMIT, TcpEndpoint, TcpTransport};
use allfold_in_network::{CollNetPlugin, Log, Refusal, local_link};
use allfold_transport_core::process::CloseOnFork;
use allfold_transport_core::{Error, ErrorKind, JobKey, Peer, Result, Transport};
use tokio::net::TcpStream;
use tokio::time;

use super::handshake::{ACCEPTED, Answer, RankId, Secret, WRONG_TOKEN};
use super::lookup::Lookup;
use crate::options::{AggregatorAddress, OffloadTarget, Settings};
use crate::router::Router;
use crate::support::blocking::on_own_thread;

/// A transport. If it has no link to the aggregator, also what the other ranks are told, and why.
type Attached = (Box<dyn Transport>, Option<(Refusal, Error)>);

struct ConnectError(Refusal, io::Error);

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self(Refusal::Unreachable, error)
    }
}

/// Gives `transport` back, with a link to `target` if that can be reached.
pub fn attach(
    transport: Box<dyn Transport>,
    target: &OffloadTarget,
    settings: &Settings,
    (key, size, rank): (JobKey, usize, usize),
    local_rank: usize,
    warn: Log,
) -> Result<Attached> {
    let id = RankId { job: key.prove(&[b"aggregated job"]), size: size as u32, rank: rank as u32 };
    let lookup = &Lookup::new(settings.environment.clone(), settings.timeout);
    let plugin = match target {
        OffloadTarget::Aggregator(at) => return attach_as(transport, at, lookup, id),
        OffloadTarget::Plugin(path) => Box::new(CollNetPlugin::new(path.clone(), local_rank)),
    };
    let link = local_link(Peer(id.size), plugin, warn)
        .map_err(|it| Error::from_source(ErrorKind::Unavailable, "cannot wait for a plugin", it))?;
    Ok((Box::new(Router::beside(transport, link, Peer(id.size))?), None))
}

pub(super) fn attach_as(
    transport: Box<dyn Transport>,
    at: &AggregatorAddress,
    lookup: &Lookup,
    id: RankId,
) -> Result<Attached> {
    Ok(match on_own_thread(async { Ok(connect(at, lookup, id).await) })? {
        Ok(link) => (Box::new(Router::beside(transport, Box::new(link), Peer(id.size))?), None),
        Err(ConnectError(refusal, cause)) => {
            let context = format!("cannot use the aggregator at {:?}", at.address);
            (transport, Some((refusal, Error::from_source(ErrorKind::Unavailable, context, cause))))
        }
    })
}

async fn connect(
    AggregatorAddress { address, token }: &AggregatorAddress,
    lookup: &Lookup,
    id: RankId,
) -> Result<TcpTransport, ConnectError> {
    let timeout = lookup.handshake_timeout();
    let mut dialled = Err(io::Error::other("the name has no address"));
    for address in lookup.addresses(address).await? {
        if dialled.is_err() {
            dialled = dial(address, timeout).await;
        }
    }
    let mut stream = dialled?;
    let at = stream.peer_addr()?;

    let wrong_token = |cause| ConnectError(Refusal::WrongToken, cause);
    let from_file =
        || async { lookup.token().await.map_err(|it| wrong_token(io::Error::other(it))) };
    let (has_token, is_local) = (!token.0.is_empty(), at.ip().to_canonical().is_loopback());
    let mut secret =
        Secret::new(&if has_token || is_local { token.clone() } else { from_file().await? });
    let mut answer = request(&mut stream, &secret, id, timeout).await?;
    // One that listens on loopback and beyond it wants the file's token here too.
    if answer[0] == WRONG_TOKEN && is_local && !has_token {
        (secret, stream) = (Secret::new(&from_file().await?), dial(at, timeout).await?);
        answer = request(&mut stream, &secret, id, timeout).await?;
    }
    let address = match answer {
        [ACCEPTED, port] => SocketAddr::new(at.ip(), port),
        [WRONG_TOKEN, _] => Err(wrong_token(io::Error::other(
            "it has another token; set the same ALLFOLD_AGGREGATOR_TOKEN for it and its jobs, \
             or let all hosts have the same ~/.allfold-token",
        )))?,
        _ => Err(io::Error::other("it has no room for the job, or is its own ancestor"))?,
    };

    let stream = CloseOnFork::open(|| stream.into_std())?;
    let addresses = Box::new(move |_| {
        let _open_for_as_long_as_the_link = &stream;
        vec![address]
    });
    let (own, size, key) = (Peer(id.rank), id.size as usize + 1, secret.link_key(&id));
    let endpoint = TcpEndpoint::bind(Ipv4Addr::LOCALHOST.into());
    let link = endpoint.and_then(|it| it.into_transport(own, size, key, addresses));
    // An aggregator has no witnesses, and gives its own end of the link up after as long.
    Ok(link.map_err(io::Error::other)?.limiting_outages(OUTAGE_LIMIT))
}

async fn dial(at: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let dialled = time::timeout(timeout, TcpStream::connect(at)).await;
    dialled.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "connection timed out"))?
}

async fn request(
    stream: &mut TcpStream,
    secret: &Secret,
    id: RankId,
    timeout: Duration,
) -> io::Result<Answer> {
    match time::timeout(timeout, secret.request(stream, id)).await {
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(io::Error::other("it closed the connection"))
        }
        answer => answer.map_err(|_| io::Error::other("it has not answered in time"))?,
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;
    use crate::options::Token;

    #[tokio::test]
    async fn a_hello_that_comes_byte_by_byte_does_not_outlast_the_deadline() {
        let (listener, pause) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Duration::from_millis(50));
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut far = listener.accept().await.unwrap().0;
        tokio::spawn(async move {
            while far.write_all(b"a").await.is_ok() {
                time::sleep(pause).await;
            }
        });
        let secret = Secret::new(&Token::default());
        let outcome = request(&mut stream, &secret, RankId::zeroed(), 4 * pause).await;
        assert!(outcome.is_err_and(|error| error.to_string().contains("not answered in time")));
    }
}
