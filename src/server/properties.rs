//! Properties of framing, paths, output cutting and comparators. The seed is fixed, so every run tries the same inputs.

use std::fs::File;
use std::io::Write;
use std::path::{Component, Path};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::clients::intake::Intake;
use super::engine::compare::difference;
use super::engine::output::{Capture, Output};
use super::ops::validate::normalise;
use super::transport::decode::{decode, sniff_id};
use crate::protocol::{Bytes, Compare, frame};

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// The frames that the server reads from a stream that comes `step` bytes at a time, and whether it ended between two.
fn read_frames(stream: &[u8], step: usize) -> (Vec<Value>, bool) {
    let (mut near, mut far) = tokio::io::duplex(step);
    let reading = async {
        let intake = Intake::new(&Default::default());
        let mut frames = Vec::new();
        loop {
            let length = match frame::read_length(&mut far).await {
                Ok(Some(length)) => length,
                end => return (frames, end.is_ok()),
            };
            let Ok(body) = intake.read_body(&mut far, length).await else { return (frames, false) };
            frames.push(serde_json::from_slice(&body.bytes).unwrap());
        }
    };
    block_on(async { tokio::join!(async move { near.write_all(stream).await.unwrap() }, reading).1 })
}

/// What is streamed of `data` when it is written `step` bytes at a time, and what is kept.
fn capture(data: &[u8], cap: usize, step: usize) -> (Vec<Vec<u8>>, Output) {
    block_on(async {
        let (mut capture, writer) = Capture::new(cap).unwrap();
        let mut writer = File::from(writer);
        let mut events = Vec::new();
        for piece in data.chunks(step) {
            writer.write_all(piece).unwrap();
            capture.drain();
            events.push(capture.fresh(false).to_vec());
        }
        events.push(capture.fresh(true).to_vec());
        let mut output = capture.finish();
        output.cut(cap);
        (events, output)
    })
}

fn accepts(output: &str, expected: &str) -> [bool; 4] {
    [Compare::Exact, Compare::Lines, Compare::Tokens, Compare::Float]
        .map(|mode| difference(output.as_bytes(), expected.as_bytes(), mode, 1e-6).is_none())
}

#[test]
fn frames_survive_the_edges_of_the_pieces_that_they_are_read_in() {
    for length in [1 << 16, 2 << 16].into_iter().flat_map(|edge| edge - 1..=edge + 1) {
        let message = json!("x".repeat(length - 2));
        let stream = [frame::encode(&message).unwrap(), frame::encode(&1).unwrap()].concat();
        assert!(read_frames(&stream, 50_000) == (vec![message, json!(1)], true), "{length} bytes");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(512)
    })]

    #[test]
    fn frames_survive_any_split(texts in vec(any::<String>(), 0..5), step in 1..40usize) {
        let messages: Vec<Value> = texts.iter().map(|text| json!({ "text": text })).collect();
        let stream: Vec<u8> = messages.iter().flat_map(|message| frame::encode(message).unwrap()).collect();
        prop_assert_eq!(read_frames(&stream, step), (messages, true));
    }

    #[test]
    fn a_cut_frame_is_an_error_and_costs_no_earlier_one(text: String, cut: prop::sample::Index) {
        let whole = frame::encode(&text).unwrap();
        let stream = [&whole[..], &whole[..1 + cut.index(whole.len() - 1)]].concat();
        prop_assert_eq!(read_frames(&stream, 7), (vec![json!(text)], false));
    }

    #[test]
    fn a_reply_to_any_frame_has_its_id(id: String, rest in vec(any::<u8>(), 0..40)) {
        let body = [format!("{{\"id\": {},", json!(id)).as_bytes(), &rest].concat();
        prop_assert_eq!([sniff_id(&body), decode(&body).0], [json!(id), json!(id)]);
    }

    #[test]
    fn a_path_is_accepted_only_if_it_names_a_file_in_the_workspace(path in r"(\.\.|\.|/|/|a|é|\\| |\x00){0,8}") {
        let parts: Vec<_> = Path::new(&path).components().filter(|part| *part != Component::CurDir).collect();
        let inside = !parts.is_empty() && parts.iter().all(|part| matches!(part, Component::Normal(_)));
        let normal = normalise(&path).ok();
        prop_assert_eq!(normal.is_some(), inside && !path.ends_with('/') && !path.contains('\0'));
        if let Some(normal) = normal {
            prop_assert_eq!(Path::new(&normal).components().collect::<Vec<_>>(), parts);
            prop_assert_eq!(normalise(&normal).unwrap(), normal);
        }
    }

    #[test]
    fn text_is_cut_at_the_last_whole_character(text: String, cap in 0..80usize, step in 1..9usize) {
        let (events, output) = capture(text.as_bytes(), cap, step);
        let end = (0..=cap.min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap();
        prop_assert_eq!((output.size, output.is_cut()), (text.len() as u64, text.len() > cap));
        prop_assert!(events.iter().all(|event| std::str::from_utf8(event).is_ok()));
        prop_assert_eq!(&events.concat(), &output.kept);
        prop_assert_eq!(output.into_text(), (text[..end].to_owned(), None));
    }

    #[test]
    fn any_bytes_are_kept_exactly(data in vec(any::<u8>(), 0..40), cap in 0..50usize, step in 1..9usize) {
        let (events, output) = capture(&data, cap, step);
        let kept = output.kept.clone();
        prop_assert!(data.starts_with(&kept) && kept.len() <= cap);
        prop_assert!(if data.len() <= cap { kept == data } else { kept.len() + 3 >= cap }, "too much was cut");
        prop_assert_eq!(&events.concat(), &kept);
        let exact = std::str::from_utf8(&kept).is_err().then(|| Bytes(kept).to_base64());
        prop_assert_eq!(output.into_text().1, exact);
    }

    #[test]
    fn each_comparator_accepts_what_a_stricter_one_does(a in "[1.0 \t\r\n]{0,4}", b in "[1.0 \t\r\n]{0,4}") {
        prop_assert_eq!(accepts(&a, &a), [true; 4]);
        prop_assert!(accepts(&a, &b).is_sorted());
        prop_assert_eq!(accepts(&a, &b)[0], a == b);
        prop_assert_eq!(accepts(&a, &b)[2], a.split_whitespace().eq(b.split_whitespace()));
        prop_assert_eq!(accepts(&a, &b), accepts(&b, &a));
    }

    #[test]
    fn lines_differ_in_anything_but_their_ends(
        lines in vec("[a-c]( [a-c])?", 2..5),
        end in "[ \t]{0,2}(\n|\r\n|\r)",
        last in "[ \r\n]{1,3}",
    ) {
        let expected = lines.join("\n");
        prop_assert_eq!(accepts(&(lines.join(&end) + &last), &expected), [false, true, true, true]);
        for moved in [lines.join(" "), lines.join("\n\n"), format!(" {expected}")] {
            prop_assert_eq!(accepts(&moved, &expected), [false, false, true, true]);
        }
        for wrong in [lines[1..].join("\n"), format!("{expected}\nd"), expected.to_uppercase()] {
            prop_assert_eq!(accepts(&wrong, &expected), [false; 4]);
        }
    }

    #[test]
    fn numbers_are_close_within_the_tolerance(mantissa in -10.0..10.0f64, exponent in -12..12, share in -0.99..0.99f64) {
        let number = mantissa * 10f64.powi(exponent);
        let allowed = 1e-6 * number.abs().max(1.0);
        let close = |output: f64| accepts(&format!("{output:e}"), &number.to_string())[3];
        prop_assert!(close(number + share * allowed));
        for far in [number + 1.01 * allowed, number - 1.01 * allowed, f64::NAN, f64::INFINITY] {
            prop_assert!(!close(far));
        }
    }
}
