// The page: a chat, and beside it the engine as it works.

import { setHasChatTemplate, startChat } from "./chat/chat.js";
import { showSnapshot, showStale } from "./engine/panels.js";
import { watchServer } from "./engine/watch.js";

startChat();
watchServer({
  onSnapshot(snapshot) {
    setHasChatTemplate(snapshot.has_chat_template);
    showSnapshot(snapshot);
  },
  onFailure: showStale,
});
