//! What a checker or an interactor makes of a case.

use std::fmt::Display;

use crate::protocol::{ErrorCode, ErrorReply, JudgeProtocol, RunResult, Status};

const MAX_MESSAGE_CHARS: usize = 2000;

pub struct Opinion {
    says: Says,
    message: String,
}

enum Says {
    Right,
    Wrong,
    /// A score, and the share of full marks that it is, if that is known. Only Kattis's protocol accepts beside it.
    Points {
        points: Option<f64>,
        credit: Option<f64>,
        accepts: bool,
    },
    /// With how it ended, in words.
    Broken(String),
    Cancelled,
}

/// The files that a judging program has written in Kattis's protocol. One that it has not written is empty.
#[derive(Default)]
pub struct Feedback {
    pub message: Vec<u8>,
    pub score: Vec<u8>,
    pub score_multiplier: Vec<u8>,
    pub next_pass: Vec<u8>,
}

fn number(text: &str) -> Option<f64> {
    text.trim_matches(|c: char| c.is_whitespace() || "()".contains(c))
        .parse()
        .ok()
        .filter(|it: &f64| it.is_finite())
}

impl Says {
    fn points(points: Option<f64>, max_points: Option<f64>, accepts: bool) -> Self {
        let credit =
            points.and_then(|points| max_points.map(|most| points / most).or((points <= 0.0).then_some(0.0)));
        Self::Points { points, credit, accepts }
    }

    /// For a Kattis validator that has accepted.
    fn of_feedback(feedback: &Feedback, max_points: Option<f64>) -> Self {
        let read = |file: &[u8]| Some(number(&String::from_utf8_lossy(file))).filter(|_| !file.is_empty());
        match (read(&feedback.score), read(&feedback.score_multiplier)) {
            _ if !feedback.next_pass.is_empty() => {
                Self::Broken("It wrote nextpass.in, and further passes are not supported.".into())
            }
            (None, None) => Self::Right,
            (Some(Some(score)), None) => Self::points(Some(score), max_points, true),
            (None, Some(Some(share))) => Self::Points { points: None, credit: Some(share), accepts: true },
            _ => Self::Broken("It must write a number to either score.txt or score_multiplier.txt.".into()),
        }
    }
}

/// For an error that is the fault of the request's checker, interactor or tests.
pub fn judge_failed(who: &str, why: impl Display) -> ErrorReply {
    ErrorReply::new(ErrorCode::JudgeFailed, format!("{who}: {:.4000}", why.to_string().trim_end()))
}

pub fn accepts(protocol: JudgeProtocol, exit_code: Option<i32>) -> bool {
    matches!((protocol, exit_code), (JudgeProtocol::Testlib, Some(0)) | (JudgeProtocol::Kattis, Some(42)))
}

impl Opinion {
    /// From the judging program's own result.
    pub fn read(
        protocol: JudgeProtocol,
        max_points: Option<f64>,
        result: &RunResult,
        feedback: &Feedback,
    ) -> Self {
        let texts = [&*String::from_utf8_lossy(&feedback.message), &result.stderr, &result.stdout];
        let message = texts.into_iter().map(str::trim).find(|text| !text.is_empty()).unwrap_or_default();
        let points =
            |text: &str| Says::points(text.split_whitespace().take(2).find_map(number), max_points, false);
        let partly = result.stderr.trim_start().strip_prefix("partially correct");
        let says = match (protocol, result.exit_code) {
            _ if result.status == Status::Cancelled => Says::Cancelled,
            // `_pc(n)` exits with n, whatever else that code means.
            (JudgeProtocol::Testlib, Some(_)) if partly.is_some() => points(partly.unwrap_or_default()),
            (JudgeProtocol::Testlib, Some(0)) => Says::Right,
            (JudgeProtocol::Kattis, Some(42)) => Says::of_feedback(feedback, max_points),
            // A wrong answer, a wrong format, more after the answer, and too little.
            (JudgeProtocol::Testlib, Some(1 | 2 | 4 | 8)) | (JudgeProtocol::Kattis, Some(43)) => Says::Wrong,
            (JudgeProtocol::Testlib, Some(7)) => points(message),
            (JudgeProtocol::OpenR1, Some(0)) if ["1", "100"].contains(&result.stdout.trim()) => Says::Right,
            (JudgeProtocol::OpenR1, Some(0)) if !result.stdout.trim().is_empty() => Says::Wrong,
            _ => Says::Broken(result.message.clone().unwrap_or("The program exited with code 0.".into())),
        };
        Self { says, message: format!("{message:.MAX_MESSAGE_CHARS$}") }
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.says, Says::Broken(_))
    }

    /// A checker that accepts the problem's own answer, and fails on another output, has rejected that output.
    pub fn beside(self, of_own_answer: &Self) -> Self {
        match of_own_answer.says {
            Says::Right | Says::Points { accepts: true, .. } => Self { says: Says::Wrong, ..self },
            Says::Points { credit: Some(share), .. } if share >= 1.0 => Self { says: Says::Wrong, ..self },
            Says::Cancelled => Self { says: Says::Cancelled, ..self },
            _ => self,
        }
    }

    /// Gives the verdict to a program that would otherwise pass, or that failed only later.
    pub fn apply(self, who: &str, result: &mut RunResult) -> Result<(), ErrorReply> {
        let (status, why) = match self.says {
            Says::Right => (result.status, result.message.take()),
            Says::Wrong => (Status::WrongAnswer, Some(format!("The {who} rejected the answer."))),
            Says::Points { points, credit, accepts } => {
                (result.points, result.credit) = (points, credit.map(|share| share.clamp(0.0, 1.0)));
                match credit.map_or(accepts, |share| share >= 1.0) {
                    true => (result.status, result.message.take()),
                    false => {
                        (Status::WrongAnswer, Some(format!("The {who} gave points in place of a pass.")))
                    }
                }
            }
            Says::Cancelled => (Status::Cancelled, Some(super::early_end::CANCELLED.into())),
            Says::Broken(how) => {
                return Err(judge_failed(
                    who,
                    format_args!("it gave no verdict in its protocol. {how} {}", self.message),
                ));
            }
        };
        (result.status, result.message) = (status, why);
        result.judge_message = Some(self.message).filter(|text| !text.is_empty());
        Ok(())
    }
}

/// The side that fails first decides, since the other's failure may only follow from it.
pub fn judge_interaction(
    program: &mut RunResult,
    program_ended_first: bool,
    opinion: Opinion,
) -> Result<(), ErrorReply> {
    if program_ended_first && program.status != Status::Ok {
        program.judge_message = Some(opinion.message).filter(|text| !text.is_empty());
        return Ok(());
    }
    opinion.apply("interactor", program)
}
