//! Asks the API server on behalf of one agent.

use futures::TryStreamExt;
use kubernetes::Client;
use tokio::{sync::mpsc, task::JoinSet};
use wire::protocol::{Get, Order, Piece};

/// An agent has two watches, and asks for a few pods at a time.
const MAX_OPEN: usize = 32;
/// Small enough that a ping does not wait long behind it.
const MAX_PIECE: usize = 16 << 10;

/// Dropping it ends the requests.
pub struct Relay {
    client: Client,
    answers: mpsc::Sender<Order>,
    open: JoinSet<()>,
}

impl Relay {
    pub fn new(client: Client) -> (Self, mpsc::Receiver<Order>) {
        let (answers, receiver) = mpsc::channel(4);
        (Self { client, answers, open: JoinSet::new() }, receiver)
    }

    pub async fn ask(&mut self, Get { get: path, number }: Get) {
        while self.open.try_join_next().is_some() {}
        let (client, answers) = (self.client.clone(), self.answers.clone());
        if self.open.len() == MAX_OPEN {
            return send(&answers, number, Piece::Broken("the client has too many requests open".into())).await;
        }
        self.open.spawn(async move {
            let passing = async {
                let mut answer = kubernetes::relay::answer(&client, &path).await?;
                send(&answers, number, Piece::Status(answer.status)).await;
                while let Some(bytes) = answer.body.try_next().await? {
                    for piece in bytes.chunks(MAX_PIECE) {
                        send(&answers, number, Piece::Body(piece.to_vec().into())).await;
                    }
                }
                Ok(Piece::End {})
            };
            let last = passing.await.unwrap_or_else(Piece::Broken);
            send(&answers, number, last).await;
        });
    }
}

async fn send(answers: &mpsc::Sender<Order>, number: u64, piece: Piece) {
    // The receiver goes only with the agent.
    let _ = answers.send(Order::Got { number, piece }).await;
}
