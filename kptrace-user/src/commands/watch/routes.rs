//! The thread that keeps asking whether the node and its pods have routes to what is selected.

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use linux::node::reachability::{self, Targets, Unreachable};
use model::time::Moment;
use tokio::sync::oneshot;

use super::{Event, Events};

const INTERVAL: Duration = Duration::from_secs(1);
/// Finding the pods takes a look at every process. It rests this many times as long as it took.
const REST: u32 = 200;
const MAX_REST: Duration = Duration::from_secs(30);

/// Takes the targets whenever they change. The first answer goes to the receiver, and each change of it to `events`.
pub fn start(events: Events) -> io::Result<(mpsc::Sender<Targets>, oneshot::Receiver<Unreachable>)> {
    let ((sender, changes), (first, receiver)) = (mpsc::channel(), oneshot::channel());
    thread::Builder::new().name("routes".into()).spawn(move || follow(&changes, first, &events))?;
    Ok((sender, receiver))
}

/// It ends with the watch.
fn follow(changes: &mpsc::Receiver<Targets>, first: oneshot::Sender<Unreachable>, events: &Events) -> Option<()> {
    let (mut targets, mut first) = (changes.recv().ok()?, Some(first));
    let (mut of_pods, mut pods_due, mut told) = (Unreachable::new(), Moment::default(), Unreachable::new());
    let or_none = |found: io::Result<_>| {
        found.inspect_err(|error| log::info!("cannot check routes: {error}")).unwrap_or_default()
    };
    loop {
        if host::now() >= pods_due {
            let started = host::now();
            of_pods = or_none(reachability::of_pods(&targets));
            pods_due = host::now() + (host::now().since(started) * REST).clamp(INTERVAL, MAX_REST);
        }
        let unreachable = &or_none(reachability::of_node(&targets)) | &of_pods;
        let is_waited_for = first.take().is_some_and(|first| first.send(unreachable.clone()).is_ok());
        if !is_waited_for && unreachable != told {
            events.blocking_send(Event::Unreachable(unreachable.clone())).ok()?;
        }
        told = unreachable;
        match changes.recv_timeout(INTERVAL) {
            Ok(changed) => targets = changes.try_iter().last().unwrap_or(changed),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}
