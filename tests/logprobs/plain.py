"""The plain forms of the fast paths, against which they are tested and timed."""


def aligned_plainly(aligner, entry, channel, start, end):
    aligner.add(entry, start, end)
    aligner.claim(channel, start, end)
    return aligner.release(end)


def plain_objects(token_text, entries):
    def described(token_id, logprob):
        return {
            "token": token_text.text(token_id),
            "bytes": list(token_text.piece(token_id)),
            "logprob": logprob,
        }

    return [
        {
            **described(entry.token_id, entry.logprob),
            "top_logprobs": list(map(described, entry.top_ids, entry.top_logprobs)),
        }
        for entry in entries
    ]
