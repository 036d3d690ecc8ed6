// Sending a message to a thread, safely again after a lost reply.

import { mayHaveActed, newId } from "../api.js";

/** Gives a function that sends a text with `post`. A text keeps its id until the server has confirmed it. */
export function messageSender(post) {
  let unconfirmed = null;
  return async (text, fields = {}) => {
    if (unconfirmed?.text !== text) unconfirmed = { text, id: newId() };
    try {
      const started = await post({ ...fields, ...unconfirmed });
      unconfirmed = null;
      return started;
    } catch (error) {
      if (mayHaveActed(error))
        error.message += " The message may have arrived. Sending the same text again adds no second one.";
      throw error;
    }
  };
}
