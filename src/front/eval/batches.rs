//! Sends the samples of one task together, so that they share one reading of its row and one jail for its tests.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::problems::Problems;
use crate::client::{Error, ReconnectingClient};
use crate::protocol::{ErrorReply, Grade, GradeOptions, GradeRequest, Sample};
use crate::sys::lock::lock;

pub const BATCH_SAMPLES: usize = 32;
/// How long a batch waits for more samples.
const GATHERING: Duration = Duration::from_millis(10);

type Waiting = (Sample, oneshot::Sender<Result<Grade, Error>>);

pub struct Batches {
    client: ReconnectingClient,
    problems: Arc<Problems>,
    options: GradeOptions,
    open: Mutex<HashMap<usize, Vec<Waiting>>>,
    too_tight: Mutex<BTreeSet<usize>>,
}

impl Batches {
    pub fn new(client: ReconnectingClient, problems: Arc<Problems>, options: GradeOptions) -> Arc<Self> {
        Arc::new(Self { client, problems, options, open: Mutex::default(), too_tight: Mutex::default() })
    }

    /// The tasks whose own solutions ran into a limit.
    pub fn too_tight(&self) -> Vec<String> {
        let tasks = lock(&self.too_tight);
        tasks.iter().map(|task| self.problems.tasks[*task].id.clone()).collect()
    }

    /// An error means that there is no daemon to go on with.
    pub async fn grade(self: &Arc<Self>, task: usize, sample: Sample) -> Result<Grade, Error> {
        let (sender, grade) = oneshot::channel();
        let count = {
            let mut open = lock(&self.open);
            let batch = open.entry(task).or_default();
            batch.push((sample, sender));
            batch.len()
        };
        let this = self.clone();
        match count {
            BATCH_SAMPLES => drop(tokio::spawn(this.send(task, self.close(task)))),
            1 => drop(tokio::spawn(async move {
                tokio::time::sleep(GATHERING).await;
                let batch = this.close(task);
                this.send(task, batch).await;
            })),
            _ => {}
        }
        grade.await.unwrap_or_else(|_| Err(Error::Protocol("it has no grade for a sample".into())))
    }

    fn close(&self, task: usize) -> Vec<Waiting> {
        lock(&self.open).remove(&task).unwrap_or_default()
    }

    async fn send(self: Arc<Self>, task: usize, batch: Vec<Waiting>) {
        if batch.is_empty() {
            return;
        }
        let (samples, senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let graded = async {
            let row = self.problems.row(task).map_err(ErrorReply::invalid)?;
            let request = GradeRequest { samples, options: self.options.clone(), ..GradeRequest::default() };
            self.client
                .retry(|client| {
                    let row = &row;
                    let request = &request;
                    async move { client.grade_row(row, request).await }
                })
                .await
        };
        let grades = match graded.await {
            Ok(graded) => {
                lock(&self.too_tight).extend(graded.is_too_tight.then_some(task));
                graded.grades.into_iter().map(Ok).collect()
            }
            Err(Error::Reply(error)) => vec![Ok(Grade::not_judged(&error)); senders.len()],
            Err(error) => vec![Err(error); senders.len()],
        };
        for (sender, grade) in senders.into_iter().zip(grades) {
            let _ = sender.send(grade);
        }
    }
}
