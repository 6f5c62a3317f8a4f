//! Pictures as model APIs accept them.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, ImageReader};
use rmcp::model::ContentBlock;

use crate::protocol::{Artifact, Bytes};

pub const MAX_SHOWN: usize = 8;
/// Anthropic's API refuses more than this on a side, once a conversation has many pictures.
const MAX_SIDE: u32 = 2000;
/// Model APIs commonly refuse an image of more than 5 MB in base64.
const MAX_BYTES: usize = 3_750_000;
/// Decoding takes time, so no more files than this are tried.
const MAX_TRIED: usize = 2 * MAX_SHOWN;

pub fn is_picture(mime: &str) -> bool {
    matches!(mime, "image/png" | "image/jpeg" | "image/gif" | "image/webp")
}

/// The pictures to show, and how many are left out.
pub fn show(files: &[Artifact]) -> (Vec<ContentBlock>, usize) {
    let pictures = || files.iter().filter(|file| is_picture(&file.mime));
    let shown: Vec<_> = (pictures().take(MAX_TRIED).filter_map(|file| fit(&file.data)).take(MAX_SHOWN))
        .map(|(data, format)| ContentBlock::image(Bytes(data).to_base64(), format.to_mime_type()))
        .collect();
    let left_out = pictures().count() - shown.len();
    (shown, left_out)
}

/// A small picture is decoded too, since a model's API rejects the whole conversation over a damaged one.
/// The decoder refuses one that takes more than 512 MiB.
fn fit(data: &[u8]) -> Option<(Vec<u8>, ImageFormat)> {
    let reader = ImageReader::new(Cursor::new(data)).with_guessed_format().ok()?;
    let format = reader.format()?;
    let mut picture = reader.decode().ok()?;
    if picture.width().max(picture.height()) > MAX_SIDE {
        picture = picture.thumbnail(MAX_SIDE, MAX_SIDE);
    } else if data.len() <= MAX_BYTES {
        return Some((data.into(), format));
    }
    // A chart is sharpest as a PNG, and a photograph fits only as a JPEG.
    encode(&picture, ImageFormat::Png).or_else(|| encode(&picture.into_rgb8().into(), ImageFormat::Jpeg))
}

fn encode(picture: &DynamicImage, format: ImageFormat) -> Option<(Vec<u8>, ImageFormat)> {
    let mut data = Cursor::new(Vec::new());
    picture.write_to(&mut data, format).ok()?;
    Some((data.into_inner(), format)).filter(|(data, _)| data.len() <= MAX_BYTES)
}
