//! The agent's end of the way to the API server through its client.

use std::{
    collections::HashMap,
    io::{self, Write},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{FutureExt, StreamExt, stream};
use kubernetes::relay::{self, Answer};
use tokio::sync::mpsc;
use wire::{
    line::write_json,
    protocol::{Get, Piece},
};

const QUEUE: usize = 64;
const GONE: &str = "the client has gone";

/// The requests whose answers have not ended.
#[derive(Default)]
pub struct Relay {
    open: Mutex<HashMap<u64, mpsc::Sender<Piece>>>,
    last: AtomicU64,
}

impl Relay {
    pub fn install(self: Arc<Self>, is_only_way: bool) {
        relay::install(Box::new(move |path| self.clone().get(path).boxed()), is_only_way);
    }

    async fn get(self: Arc<Self>, path: String) -> Result<Answer, String> {
        let ((sender, mut pieces), number) = (mpsc::channel(QUEUE), self.last.fetch_add(1, Relaxed));
        self.open().retain(|_, sender| !sender.is_closed());
        self.open().insert(number, sender);
        let mut stderr = io::stderr();
        write_json(&Get { get: path, number }, &mut stderr).and_then(|()| stderr.flush()).map_err(|_| GONE)?;
        let status = match pieces.recv().await {
            Some(Piece::Status(status)) => status,
            Some(Piece::Broken(reason)) => return Err(reason),
            _ => return Err(GONE.into()),
        };
        let body = stream::poll_fn(move |context| {
            pieces.poll_recv(context).map(|piece| match piece? {
                Piece::Body(bytes) => Some(Ok(bytes.into())),
                Piece::Broken(reason) => Some(Err(reason)),
                Piece::End {} | Piece::Status(_) => None,
            })
        });
        Ok(Answer { status, body: body.fuse().boxed() })
    }

    /// It blocks while the reader is behind.
    pub fn pass_on(&self, number: u64, piece: Piece) {
        let sender = match piece {
            Piece::End {} | Piece::Broken(_) => self.open().remove(&number),
            _ => self.open().get(&number).cloned(),
        };
        // Whoever asked may have given up.
        let _ = sender.map(|sender| sender.blocking_send(piece));
    }

    fn open(&self) -> MutexGuard<'_, HashMap<u64, mpsc::Sender<Piece>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
