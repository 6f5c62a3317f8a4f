//! What must hold for any input, one function a target. A panic is a finding.

use std::collections::BTreeMap;
use std::io::Cursor;

use crate::config::budget::Budget;
use crate::config::reference::Reference;
use crate::config::runtime::{Definition, Kind};
use crate::config::{Config, Scheduler};
use crate::front::http::e2b::envelopes;
use crate::front::images::dockerfile::plan::Plan;
use crate::front::images::dockerfile::{pattern, words};
use crate::front::records::reader::Records;
use crate::grading::{answer, layouts, row};
use crate::languages::builtin::rules;
use crate::languages::command::Variables;
use crate::languages::python::imports;
use crate::languages::rules::Source;
use crate::object::Object;
use crate::protocol::{Compare, Data, RunRequest, frame};
use crate::protocol::{GradeOptions, Sample};
use crate::server::clients::intake::Intake;
use crate::server::engine::compare::difference;
use crate::server::engine::value::{Rule, Value, is_within_bounds};
use crate::server::ops::request::{Op, Work};
use crate::server::transport::decode::decode;

pub fn request(data: &[u8]) {
    let (id, op) = decode(data);
    assert!(id.is_null() || id.is_number() || id.is_string());
    match op {
        Ok(Op::Work(Work::Run(request))) => {
            if let Some(Ok(budget)) = request.allow.as_deref().map(Budget::parse) {
                assert_eq!(Budget::parse(&budget.effects()).unwrap().effects(), budget.effects());
            }
            let text = serde_json::to_string(&request).unwrap();
            let again: RunRequest = serde_json::from_str(&text).unwrap();
            assert_eq!((again.code, again.files, again.stdin), (request.code, request.files, request.stdin));
        }
        Ok(_) => {}
        Err(error) => assert!((1..4096).contains(&error.message.len())),
    }
}

/// The server's reader and the client's find the same frames, and those make up the start of the stream.
pub fn framing(data: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let (intake, mut server, mut client) = (Intake::new(&Scheduler::default()), data, data);
        let mut joined = Vec::new();
        while let Ok(Some(length)) = frame::read_length(&mut server).await {
            let Ok(body) = intake.read_body(&mut server, length).await else { break };
            assert_eq!(frame::read(&mut client).await.unwrap().unwrap(), body.bytes);
            joined.extend((length as u32).to_be_bytes().iter().chain(&body.bytes));
        }
        assert!(data.starts_with(&joined));
        assert_eq!(matches!(frame::read(&mut client).await, Ok(None)), joined.len() == data.len());
    });
}

pub fn config(data: &[u8]) {
    match Config::parse("config.toml".as_ref(), data) {
        Ok(config) => {
            assert_eq!(config.ceilings().exceeded_by(&config.defaults().to_limits()), None);
            let _ = config.runtime_tables();
        }
        Err(error) => assert!(error.to_string().starts_with("config.toml:"), "{error}"),
    }
}

/// Whatever the code says, its file stays in the workspace and its class cannot pass for an option.
pub fn source(data: &[u8]) {
    let code = String::from_utf8_lossy(data);
    let files = BTreeMap::from([("part.c".to_owned(), data.into())]);
    assert!(imports::declared(&code, 1000).iter().all(|module| !module.is_empty()));
    for kind in [Kind::Python, Kind::Javascript, Kind::C, Kind::Java] {
        let definition =
            Definition { source: "main.c".into(), preload: vec!["numpy".into()], ..Definition::default() };
        let reading = Source { definition: &definition, code: &code, files: &files }.read(rules(kind));
        let name = &reading.file_name;
        assert!(name.len() <= 255 && !name.contains(['/', '\0']) && !name.starts_with(['.', '-']), "{name}");
        let main = Variables::default().with_reading(&reading).expand(&["{main}".into()]);
        assert!(main.iter().all(|word| !word.starts_with(['-', '@']) && !word.contains('\0')), "{main:?}");
        assert!(reading.preload == 0 || code.contains("numpy"));
    }
}

/// A NUL parts the output from the answer. Each comparator accepts all that a stricter one does.
pub fn compare(data: &[u8]) {
    let (output, expected) = data.split_at(data.iter().position(|byte| *byte == 0).unwrap_or(0));
    let expected = expected.get(1..).unwrap_or_default();
    let modes = [Compare::Exact, Compare::Lines, Compare::Tokens, Compare::Float];
    let accepted = modes.map(|mode| difference(output, expected, mode, 1e-6).is_none());
    assert!(accepted.is_sorted());
    assert_eq!(accepted[0], output == expected);
    let accepts = |mode| difference(output, expected, mode, 1e-6).is_none();
    assert!(accepts(Compare::Tokens) <= (accepts(Compare::TokensAnyCase) && accepts(Compare::Numbers)));
    assert!(accepts(Compare::Exact) <= accepts(Compare::Livecodebench));
    let others = [Compare::TokensAnyCase, Compare::Numbers, Compare::Livecodebench];
    assert!(modes.iter().chain(&others).all(|mode| difference(data, data, *mode, 0.0).is_none()));
}

/// A NUL parts two values. Each equals itself, equality has no direction, and a set agrees with it.
pub fn value(data: &[u8]) {
    is_within_bounds(data);
    let Some((a, b)) = std::str::from_utf8(data).ok().and_then(|text| text.split_once('\0')) else { return };
    let (Ok(a), Ok(b)) = (Data::from_json(a), Data::from_json(b)) else { return };
    let (a, b) = (a.json(), b.json());
    let same = |a: &str, b: &str, compare, tolerance| {
        Some(Value::parse(a).ok()?.matches(&Value::parse(b).ok()?, Rule { compare, tolerance }))
    };
    let equal = |a: &str, b: &str| same(a, b, Some(Compare::Exact), None);
    let Some(are_equal) = equal(a, b) else { return };
    assert_eq!((equal(a, a), equal(b, a)), (Some(true), Some(are_equal)));
    assert!(Some(are_equal) <= same(a, b, None, Some(1e-6)));
    let set = |items: &[&str]| format!(r#"{{"$set":[{}]}}"#, items.join(","));
    if let Some(is_one_item) = equal(&set(&[a, b]), &set(&[a])) {
        assert_eq!((is_one_item, equal(&set(&[a, b]), &set(&[b, a]))), (are_equal, Some(true)));
    }
}

/// The streams of E2B's API read the same however they are cut. The first byte says how.
pub fn streams(data: &[u8]) {
    let Some((step, stream)) = data.split_first() else { return };
    let messages = |step| {
        let (mut reader, mut messages) = (envelopes::Reader::default(), Vec::new());
        for piece in stream.chunks(step) {
            reader.push(piece);
            while let Some(message) = reader.next_message().ok()? {
                messages.push(message.to_vec());
            }
        }
        Some((messages, reader.is_between_messages()))
    };
    let step = usize::from(*step) + 1;
    assert_eq!(messages(step), messages(data.len()));
}

/// Reading ends, lines never go back, and a record that is written out reads the same.
pub fn records(data: &[u8]) {
    let Ok(records) = Records::new(Cursor::new(data.to_vec())) else { return };
    let mut line = 1;
    for record in records.map_while(Result::ok) {
        assert!(record.place.line >= std::mem::replace(&mut line, record.place.line));
        let Ok(object) = record.object else { continue };
        assert!(!object.text().contains(['\n', '\r']));
        assert_eq!(Object::parse(object.text().as_bytes()).ok().unwrap().text(), object.text());
        let _ = crate::front::records::request::parse(&object);
    }
}

/// A row is read or refused, and a reply gives code or a reason. The first line is the row, and the rest the reply.
pub fn grading(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (first, reply) = text.split_once('\n').unwrap_or((&text, ""));
    let _ = answer::python_in(reply);
    // Trainers pass rows as text too, which may be a Python literal.
    for json in [first.to_owned(), serde_json::to_string(first).unwrap()] {
        let Ok(row) = row::unwrap(&json) else { continue };
        let Ok(problem) = layouts::recognise(&row).and_then(|layout| layouts::read(layout, &row)) else {
            continue;
        };
        let options = GradeOptions { extract_code: true, ..GradeOptions::default() };
        if let Ok(code) = answer::solution(&Sample::new(reply), &problem, &["f"], &options) {
            assert!(!code.trim().is_empty());
        }
    }
}

/// A Dockerfile is read or refused. So is each of its words as a variable's use, a wildcard and an image's name.
pub fn dockerfile(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let variables = BTreeMap::from([("A".to_owned(), "a b/é".to_owned())]);
    let _ = Plan::new(&text, &variables, None);
    let _ = words::expand_text(&text, &variables);
    for word in words::split(&text, '\\').into_iter().take(16) {
        let _ = (words::expand(word, &variables, '\\'), pattern::compile(word, true));
        if let Ok(name) = Reference::parse(word).map(|reference| reference.canonical()) {
            assert_eq!(Reference::parse(&name).unwrap().canonical(), name);
        }
    }
}

/// Reads a layer, which may be compressed, and writes nothing.
pub fn archive(data: &[u8]) {
    use crate::archive::{decompress::decompress, extract, files::tidy};
    let Ok(stream) = decompress(data) else { return };
    let mut allowance = extract::Allowance { bytes: 1 << 20, entries: 100 };
    let _ = extract::each_entry(std::io::Read::take(stream, 4 << 20), |entry, bytes| {
        allowance.take(bytes)?;
        let path = tidy(&entry.path()?);
        assert!(path.iter().all(|part| part != ".."), "{path:?}");
        entry.link_name()?;
        entry.pax_extensions()?.into_iter().flatten().try_for_each(|field| field.map(drop))?;
        Ok(())
    });
}
